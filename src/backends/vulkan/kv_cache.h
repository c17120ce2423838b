#pragma once

#include "backends/vulkan/runtime/memory.h"
#include "program/backend.h"

namespace lanner::vulkan {

// The pages of every cache group. A page holds its tokens for all the group's layers, and shaders
// get its address, so that a pool can be spread over many buffers. shaders/kv.glsl has the rest.
class KvCache {
 public:
  // Only lays the pages out.
  KvCache(const Program& program, KvType type);

  const std::vector<int64_t>& page_bytes() const { return page_bytes_; }
  void allocate(const LogicalDevice& device, std::span<const int> pages);

  Address page(size_t group, int32_t index) const {
    return index == kNoPage ? 0 : pools_[group][index].address;
  }
  const Place& place(size_t group, int32_t index) const { return pools_[group][index]; }
  const CacheArguments& arguments(CacheId cache) const { return caches_[cache]; }
  uint32_t shader_type() const;
  int64_t token_bytes(const Cache& cache) const;

 private:
  KvType type_;
  std::vector<CacheArguments> caches_;
  std::vector<int64_t> page_bytes_;
  std::vector<Memory> pools_;
};

}  // namespace lanner::vulkan
