#include "backends/cpu/cache/kv_cache.h"

#include <numeric>

#include "base/sizes.h"

namespace lanner::cpu {
namespace {

constexpr int kMaxHeadSize = 1 << 16;

HeadLayout lay_out(const Cache& cache, KvForm form) {
  if (cache.key_size > kMaxHeadSize || cache.value_size > kMaxHeadSize) {
    fail("attention heads may be {} wide at most", kMaxHeadSize);
  }
  if (cache.block_tokens > 1) {
    const int bytes = 4 * cache.key_size * kPageTokens / cache.block_tokens;
    return {
        .form = KvForm::F32, .key_size = cache.key_size, .key_bytes = round_up(bytes, kLineBytes)};
  }
  // A latent is summed along both of its axes, and pairs suit only one.
  if (cache.is_latent && form == KvForm::Pairs) form = KvForm::BF16;
  const int scale_bytes = has_scales(form) ? 4 : 0;
  HeadLayout layout = {.form = form,
                       .key_size = cache.key_size,
                       .value_size = cache.value_size,
                       .value_stride = round_up(cache.value_size, kMaxLanes),
                       .value_groups = ceil_div(cache.value_size, kGroupColumns)};
  const auto for_page = [](int token_bytes) {
    return round_up(token_bytes * kPageTokens, kLineBytes);
  };
  layout.key_scales_at = for_page(round_up(cache.key_size, 2) * element_bytes(form));
  layout.key_bytes =
      layout.key_scales_at + for_page(ceil_div(cache.key_size, kGroupColumns) * scale_bytes);
  layout.value_scales_at = for_page(layout.value_stride * element_bytes(form));
  layout.value_bytes = layout.value_scales_at + for_page(layout.value_groups * scale_bytes);
  return layout;
}

}  // namespace

KvCache::KvCache(const Program& program, KvForm form) : page_bytes_(program.groups.size()) {
  for (const Cache& cache : program.caches) {
    const HeadLayout layout = lay_out(cache, form);
    caches_.push_back({layout, cache.heads, cache.group, page_bytes_[cache.group]});
    page_bytes_[cache.group] += int64_t{cache.heads} * (layout.key_bytes + layout.value_bytes);
  }
}

int64_t KvCache::slack_bytes() const {
  return (kSpanPages - 1) * std::reduce(page_bytes_.begin(), page_bytes_.end());
}

void KvCache::allocate(std::span<const int> pages) {
  for (size_t group = 0; group < page_bytes_.size(); ++group) {
    const auto whole = round_up<int64_t>(pages[group], kSpanPages);
    pools_.emplace_back(checked_mul(whole, page_bytes_[group], "the KV cache"));
  }
}

HeadPage KvCache::page_at(const Step& step, CacheId cache, int head, int sequence,
                          int position) const {
  const int entry = step.sequences[sequence].first_page + position / kPageTokens;
  return head_page(caches_[cache], head, step.pages[caches_[cache].group][entry]);
}

std::vector<std::span<std::byte>> KvCache::pieces_of_page(int group, int32_t page) const {
  std::vector<std::span<std::byte>> pieces;
  for (const Placed& cache : caches_) {
    for (int head = 0; cache.group == group && head < cache.heads; ++head) {
      const auto [keys, values] = head_page(cache, head, page);
      pieces.emplace_back(keys, cache.layout.key_bytes);
      pieces.emplace_back(values, cache.layout.value_bytes);
    }
  }
  return pieces;
}

HeadPage KvCache::head_page(const Placed& cache, int head, int64_t page) const {
  const auto& [layout, heads, group, offset] = cache;
  const int64_t head_at = offset + int64_t{head} * (layout.key_bytes + layout.value_bytes);
  std::byte* run =
      pools_[group].data() + (page / kSpanPages * page_bytes_[group] + head_at) * kSpanPages;
  return {run + page % kSpanPages * layout.key_bytes,
          run + kSpanPages * layout.key_bytes + page % kSpanPages * layout.value_bytes};
}

}  // namespace lanner::cpu
