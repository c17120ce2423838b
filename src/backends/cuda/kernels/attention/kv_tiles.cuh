#pragma once

#include <algorithm>

#include "backends/cuda/kernels/attention/kv.cuh"

// A tile is the few keys and values that a warp takes at once, from the cache or from a copy.

namespace lanner::cuda {

// How a cache is read: as it is, as bytes with scales, or through a conversion.
enum class Reading { Bf16, Q8, Fp8, Converted };

// Calls visit(std::integral_constant<Reading, how>).
template <class Visit>
auto with_reading(KvType type, Visit visit) {
  if (type == KvType::BF16) return visit(std::integral_constant<Reading, Reading::Bf16>{});
  if (type == KvType::Q8) return visit(std::integral_constant<Reading, Reading::Q8>{});
  if (type == KvType::FP8) return visit(std::integral_constant<Reading, Reading::Fp8>{});
  return visit(std::integral_constant<Reading, Reading::Converted>{});
}

template <int Size, Reading R>
struct TileShape {
  static constexpr bool kIsBytes = R == Reading::Q8 || R == Reading::Fp8;
  // Bytes are half as large, so a tile of them is twice as long.
  static constexpr int kKeys = std::max(16, (kIsBytes ? 4096 : 2048) / Size);
  using Piece = std::conditional_t<kIsBytes, uint2, uint4>;
};

// Goes from memory straight into the registers that the tensor cores want.
template <int Size, Reading R>
struct CachedTile {
  using Shape = TileShape<Size, R>;
  const KvCache& cache;
  int64_t first_token;  // counts through the whole pool

  LANNER_DEVICE CachedTile(const KvCache& cache, int64_t block, int tile)
      : cache(cache), first_token(block * kPageTokens + tile * Shape::kKeys % kPageTokens) {}

  LANNER_DEVICE const KvPool& pool(bool is_value) const {
    return is_value ? cache.values : cache.keys;
  }
  // Piece `at` of an atom; see piece_index.
  LANNER_DEVICE auto piece(bool is_value, int atom, int at) const {
    const int64_t first = first_token * (Size / 8) + atom * 64;
    if constexpr (R == Reading::Converted) {
      return load_converted(cache.type, pool(is_value).data, first + at);
    } else {
      return load_once(reinterpret_cast<const typename Shape::Piece*>(pool(is_value).data) + first +
                       at);
    }
  }
  LANNER_DEVICE float2 scales(bool is_value, int pair) const {
    return __ldcg(reinterpret_cast<const float2*>(pool(is_value).scales + first_token) + pair);
  }

  LANNER_DEVICE void prefetch() const {
    const int key_bytes = Size * element_bytes(cache.type);
    for (int at = lane_id() * 64; at < Shape::kKeys * key_bytes; at += 32 * 64) {
      prefetch_to_l2(cache.keys.data + first_token * key_bytes + at);
      prefetch_to_l2(cache.values.data + first_token * key_bytes + at);
    }
  }
};

// A copy in shared memory, which can be on its way while other tiles are multiplied.
template <int Size, Reading R>
class alignas(128) StagedTile {
  using Shape = TileShape<Size, R>;
  using Piece = typename Shape::Piece;
  static constexpr int kPieces = Shape::kKeys * Size / 8, kInCopy = 16 / sizeof(Piece);

 public:
  // So many threads, from a multiple of that number, start the copies. Well past `keys`, the tile
  // keeps what it had.
  template <int Threads, bool Once>
  LANNER_DEVICE void fetch(const CachedTile<Size, R>& from, int keys = Shape::kKeys) {
    const int thread = threadIdx.x % Threads;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Piece* source = reinterpret_cast<const Piece*>(from.pool(side).data) +
                            from.first_token * (Size / 8) + thread * kInCopy;
      const uint32_t target = shared_address(pieces_[side] + placed(side, thread * kInCopy));
#pragma unroll
      for (int i = 0; i < kPieces; i += Threads * kInCopy) {
        if (i / Size * 8 >= keys) break;
        (Once ? copy16_async_once : copy16_async)(target + i * sizeof(Piece), source + i);
      }
    }
    if (constexpr int kCopies = Shape::kKeys / 4; Shape::kIsBytes && thread < 2 * kCopies) {
      const float* scales = thread < kCopies ? from.cache.keys.scales : from.cache.values.scales;
      copy16_async(shared_address(scales_) + thread * 16,
                   scales + from.first_token + thread % kCopies * 4);
    }
  }

  LANNER_DEVICE Piece piece(bool is_value, int atom, int at) const {
    return (pieces_[is_value] + placed(is_value, at))[atom * 64];
  }
  LANNER_DEVICE float2 scales(bool is_value, int pair) const { return scales_[is_value][pair]; }

 private:
  // The lanes that read together then find their pieces in different banks.
  static LANNER_DEVICE int placed(bool is_value, int at) {
    if (Shape::kIsBytes) return at ^ (is_value ? at >> 1 & 8 : at >> 2 & 4);
    return is_value ? at : at ^ (at >> 1 & 4);
  }

  Piece pieces_[2][kPieces];
  float2 scales_[2][Shape::kIsBytes ? Shape::kKeys / 2 : 1];
};

}  // namespace lanner::cuda
