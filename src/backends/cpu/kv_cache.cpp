#include "backends/cpu/kv_cache.h"

#include "base/sizes.h"

namespace lanner::cpu {
namespace {

constexpr int kMaxHeadSize = 1 << 16;

HeadLayout lay_out(const Cache& cache, KvType type) {
  if (cache.key_size > kMaxHeadSize || cache.value_size > kMaxHeadSize) {
    fail("attention heads may be {} wide at most", kMaxHeadSize);
  }
  const int element_bytes = type == KvType::F32 ? 4 : type == KvType::Q8 ? 1 : 2;
  const int scale_bytes = type == KvType::Q8 ? 4 : 0;
  HeadLayout layout = {.type = type,
                       .key_size = cache.key_size,
                       .value_size = cache.value_size,
                       .value_stride = round_up(cache.value_size, kMaxLanes),
                       .value_groups = ceil_div(cache.value_size, kGroupColumns)};
  const auto append = [&](int token_bytes) {
    return layout.bytes += round_up(token_bytes * kPageTokens, kLineBytes);
  };
  layout.key_scales_at = append(cache.key_size * element_bytes);
  layout.values_at = append(ceil_div(cache.key_size, kGroupColumns) * scale_bytes);
  layout.value_scales_at = append(layout.value_stride * element_bytes);
  append(layout.value_groups * scale_bytes);
  return layout;
}

}  // namespace

KvCache::KvCache(const Program& program, KvType type) : page_bytes_(program.groups.size()) {
  for (const Cache& cache : program.caches) {
    const HeadLayout layout = lay_out(cache, type);
    caches_.push_back({layout, cache.heads, cache.group, page_bytes_[cache.group]});
    page_bytes_[cache.group] += int64_t{cache.heads} * layout.bytes;
  }
}

void KvCache::allocate(std::span<const int> pages) {
  for (size_t group = 0; group < page_bytes_.size(); ++group) {
    pools_.emplace_back(checked_mul(pages[group], page_bytes_[group], "the KV cache"));
  }
}

}  // namespace lanner::cpu
