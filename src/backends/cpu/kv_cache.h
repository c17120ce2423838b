#pragma once

#include <deque>
#include <span>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/memory.h"

namespace lanner::cpu {

// Keys and values. A page holds its tokens for every cache of its group in one piece, so that
// memory is committed a page at a time.
class KvCache {
 public:
  KvCache(const Program& program, KvType type);

  const std::vector<int64_t>& page_bytes() const { return page_bytes_; }
  void allocate(std::span<const int> pages);

  int heads(CacheId cache) const { return caches_[cache].heads; }
  const HeadLayout& layout(CacheId cache) const { return caches_[cache].layout; }
  // One head's part of the page that holds a position of a sequence.
  std::byte* head_at(const Step& step, CacheId cache, int head, int sequence, int position) const {
    const Placed& placed = caches_[cache];
    const int page =
        step.pages[placed.group][step.sequences[sequence].first_page + position / kPageTokens];
    return pools_[placed.group].data() + page * page_bytes_[placed.group] + placed.offset +
           int64_t{head} * placed.layout.bytes;
  }

 private:
  struct Placed {
    HeadLayout layout;
    int heads, group;
    int64_t offset;  // in a page
  };

  std::vector<Placed> caches_;
  std::vector<int64_t> page_bytes_;
  std::deque<Memory> pools_;
};

}  // namespace lanner::cpu
