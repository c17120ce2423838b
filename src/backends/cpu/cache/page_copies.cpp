// How a CpuKvStore's pages are copied out and in.

#include "backends/common/page_pieces.h"
#include "backends/cpu/executor.h"

namespace lanner::cpu {

void CpuKvStore::copy_pages(CopyTo to, std::span<const PageCopy> copies) {
  copy_host_pages(to, copies, [&](const PageCopy& copy, const auto& add) {
    if (copy.pool == std::ssize(cache.page_bytes()))
      return add(states.slot(copy.page), states.slot_bytes());
    std::vector<std::span<std::byte>> pieces = cache.pieces_of_page(copy.pool, copy.page);
    pieces.push_back(kept.row_of_page(copy.pool, copy.page));
    for (const std::span<std::byte> piece : pieces) add(piece.data(), std::ssize(piece));
  });
}

}  // namespace lanner::cpu
