#pragma once

#include <array>
#include <cstdint>

namespace lanner {

// Only sequences of one scope share pages and snapshots. The value is a SHA-256 digest of all that
// sets a request apart besides its tokens, so it is the same in every process.
using CacheScope = std::array<uint64_t, 4>;

// The scope of the page that holds `position`, and of those after it. An image's tokens are all
// alike, so its pixels set its pages apart in this way.
struct LaterScope {
  int position;
  CacheScope scope;
};

}  // namespace lanner
