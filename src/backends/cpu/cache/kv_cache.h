#pragma once

#include <deque>
#include <span>
#include <vector>

#include "backends/common/host_memory.h"
#include "backends/cpu/kernels.h"
#include "program/program.h"
#include "program/step.h"

namespace lanner::cpu {

// Keys and values. Pages lie in slabs of kSpanPages, as [slab][cache][head][keys, values][page].
// Consecutive pages of a head are then one long run: scattered, they were read at 60% of the rate.
// Memory is still committed as it is used, a slab at a time.
class KvCache {
 public:
  KvCache(const Program& program, KvForm form);

  const std::vector<int64_t>& page_bytes() const { return page_bytes_; }
  // What rounding up to whole slabs may add.
  int64_t slack_bytes() const;
  void allocate(std::span<const int> pages);

  int heads(CacheId cache) const { return caches_[cache].heads; }
  const HeadLayout& layout(CacheId cache) const { return caches_[cache].layout; }
  // One head's part of the page that holds a position of a sequence.
  HeadPage page_at(const Step& step, CacheId cache, int head, int sequence, int position) const;
  // All the bytes of a page.
  std::vector<std::span<std::byte>> pieces_of_page(int group, int32_t page) const;

 private:
  struct Placed {
    HeadLayout layout;
    int heads, group;
    int64_t offset;  // in a page
  };

  HeadPage head_page(const Placed& cache, int head, int64_t page) const;

  std::vector<Placed> caches_;
  std::vector<int64_t> page_bytes_;
  std::deque<HostMemory> pools_;
};

}  // namespace lanner::cpu
