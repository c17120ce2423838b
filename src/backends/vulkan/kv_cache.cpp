#include "backends/vulkan/kv_cache.h"

#include "base/sizes.h"

namespace lanner::vulkan {

KvCache::KvCache(const Program& program, KvType type)
    : type_(type), page_bytes_(program.groups.size()) {
  for (const Cache& cache : program.caches) {
    int64_t& bytes = page_bytes_[cache.group];
    caches_.push_back({static_cast<uint>(bytes), static_cast<uint>(cache.group),
                       static_cast<uint>(page_bytes_.size())});
    bytes += kPageTokens * token_bytes(cache);
    if (bytes > INT32_MAX) fail("the model's keys and values are too large for a page");
  }
}

void KvCache::allocate(const LogicalDevice& device, std::span<const int> pages) {
  for (size_t group = 0; group < page_bytes_.size(); ++group) {
    pools_.emplace_back(device, Where::Device, std::vector(pages[group], page_bytes_[group]),
                        "the KV cache");
  }
}

uint32_t KvCache::shader_type() const {
  switch (type_) {
    case KvType::F32: return kKvF32;
    case KvType::F16: return kKvF16;
    case KvType::BF16: return kKvBf16;
    case KvType::Q8: return kKvQ8;
    case KvType::FP8: return kKvFp8;
  }
  __builtin_unreachable();
}

int64_t KvCache::token_bytes(const Cache& cache) const {
  if (cache.block_tokens > 1) return 4 * cache.key_size / cache.block_tokens;
  const int64_t values = round_up(cache.key_size, 8) + round_up(cache.value_size, 8);
  return cache.heads * (values * element_bytes(type_) + (is_bytes(type_) ? 16 : 0));
}

}  // namespace lanner::vulkan
