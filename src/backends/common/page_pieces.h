#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "base/os/machine.h"
#include "base/sizes.h"
#include "base/thread_pool.h"
#include "program/page_copier.h"

// A page lies on its device in several pieces, which follow each other on the host. `Place` names a
// byte of the device, and a count of bytes can be added to it.

namespace lanner {

template <class Place>
struct PagePiece {
  Place device;
  std::byte* host;
  int64_t bytes;
};

// Small enough to share among threads, or among a kernel's blocks.
inline constexpr int64_t kMaxPieceBytes = 128 << 10;

// for_each_piece(copy, add) calls add(place, bytes) for each piece of that page.
template <class Place, class ForEachPiece>
std::vector<PagePiece<Place>> pieces_of(std::span<const PageCopy> copies,
                                        const ForEachPiece& for_each_piece) {
  std::vector<PagePiece<Place>> pieces;
  for (const PageCopy& copy : copies) {
    int64_t used = 0;
    for_each_piece(copy, [&](Place place, int64_t bytes) {
      if (used + bytes > std::ssize(copy.host)) fail("a page is larger than its footprint");
      for (int64_t at = 0; at < bytes; at += kMaxPieceBytes) {
        pieces.push_back({place + at, &copy.host[used + at], std::min(kMaxPieceBytes, bytes - at)});
      }
      used += bytes;
    });
  }
  return pieces;
}

// For a device that computes in host memory.
template <class ForEachPiece>
void copy_host_pages(CopyTo to, std::span<const PageCopy> copies,
                     const ForEachPiece& for_each_piece) {
  for (const auto& [device, host, bytes] : pieces_of<std::byte*>(copies, for_each_piece)) {
    to == CopyTo::Host ? std::memcpy(host, device, bytes) : std::memcpy(device, host, bytes);
  }
}

// For a GPU. Pieces pass through two buffers that it can reach: while it works on one, the host's
// threads fill or empty the other.
template <class Place>
class PageStager {
 public:
  static constexpr int64_t kBufferBytes = 32 << 20;
  static constexpr size_t kMaxPieces = 8192;  // in a buffer

  virtual ~PageStager() = default;

  void copy(CopyTo to, std::span<const PagePiece<Place>> pieces) {
    const auto copy_on_host = [&](int buffer) {
      std::byte* const start = memory_of(buffer);
      threads_.for_each(static_cast<int>(staged_[buffer].size()), [&](int i, int) {
        const auto& [piece, at] = staged_[buffer][i];
        to == CopyTo::Host ? std::memcpy(piece.host, start + at, piece.bytes)
                           : std::memcpy(start + at, piece.host, piece.bytes);
      });
    };
    staged_ = {};
    for (int buffer = 0; !pieces.empty() || !staged_[0].empty() || !staged_[1].empty();
         buffer ^= 1) {
      if (!staged_[buffer].empty()) {
        finish(buffer);
        if (to == CopyTo::Host) copy_on_host(buffer);
      }
      pieces = stage(pieces, staged_[buffer]);
      if (staged_[buffer].empty()) continue;
      if (to == CopyTo::Device) copy_on_host(buffer);
      start(to, buffer, staged_[buffer]);
    }
  }

 protected:
  struct Staged {
    PagePiece<Place> piece;
    int64_t at;  // in the buffer; a multiple of 16
  };

 private:
  static constexpr int kMaxThreads = 12;

  // Returns the pieces that are left.
  static auto stage(std::span<const PagePiece<Place>> pieces, std::vector<Staged>& staged) {
    staged.clear();
    int64_t at = 0;
    for (const PagePiece<Place>& piece : pieces.first(std::min(pieces.size(), kMaxPieces))) {
      if (at + piece.bytes > kBufferBytes) break;
      staged.push_back({piece, at});
      at += round_up<int64_t>(piece.bytes, 16);
    }
    return pieces.subspan(staged.size());
  }

  virtual std::byte* memory_of(int buffer) = 0;
  // Has the device copy between the pieces and the buffer, and then waits for that.
  virtual void start(CopyTo to, int buffer, std::span<const Staged> pieces) = 0;
  virtual void finish(int buffer) = 0;

  ThreadPool threads_{std::min(usable_cores(), kMaxThreads)};
  std::array<std::vector<Staged>, 2> staged_;
};

}  // namespace lanner
