// What prepare_heads.cu does, for many rows and the usual heads, in a fifth of the instructions: a
// lane has a piece of eight elements, so a warp takes several heads at once. A block takes a row.

#include "backends/cuda/kernels/attention/kv.cuh"

namespace lanner::cuda {
namespace {

constexpr int kThreads = 128;

template <int Size>
class Piece {
 public:
  static constexpr int kLanes = Size / 8;  // of a head
  static LANNER_DEVICE int index() { return threadIdx.x % kLanes; }

  template <class Number>
  LANNER_DEVICE Piece(const Number* head, const RmsNorm& norm) {
    const auto packed = Packed<Number, 8>::from(head + index() * 8);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) x_[i] = packed[i];
    if (!norm.on) return;
#pragma unroll
    for (int i = 0; i < 8; ++i) squares = fmaf(x_[i], x_[i], squares);
    const float factor = rms_factor(warp_sum<kLanes>(squares), Size, norm.epsilon);
#pragma unroll
    for (int i = 0; i < 8; ++i) x_[i] *= factor;
    if (!norm.gain) return;
    const auto gains = Packed<float, 8>::from(norm.gain + index() * 8);
#pragma unroll
    for (int i = 0; i < 8; ++i) x_[i] *= gains[i];
  }

  // Each turn has the factors of an element and of its partner, which the other lane has.
  LANNER_DEVICE void turn(const float2 (&turns)[8], int other_lane) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      x_[i] = fmaf(x_[i], turns[i].x, __shfl_sync(kAllLanes, x_[i], other_lane) * turns[i].y);
    }
  }

  LANNER_DEVICE uint4 bf16() const {
    return to_bf16({x_[0], x_[1], x_[2], x_[3]}, {x_[4], x_[5], x_[6], x_[7]});
  }

  LANNER_DEVICE void store(KvType type, const KvPool& pool, int64_t block, int token) {
    const int64_t at = block * (kPageTokens * kLanes) + piece_index<Size>(token, index());
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      x_[i] = storable(type, x_[i]), largest = fmaxf(largest, fabsf(x_[i]));
    if (type == KvType::BF16) {
      reinterpret_cast<uint4*>(pool.data)[at] = bf16();
      return;
    }
    const ByteScale scale(type, warp_max<kLanes>(largest));
    const auto word = [&](const float* four) {
      return scale.round(four[0], four[2]) | scale.round(four[1], four[3]) << 16;
    };
    reinterpret_cast<uint2*>(pool.data)[at] = {word(x_), word(x_ + 4)};
    if (index() == 0) pool.scales[block * kPageTokens + token] = scale.scale;
  }

 private:
  float x_[8];
};

template <class Number, int Size>
__global__ void __launch_bounds__(kThreads, 8)
    prepare_kernel(const __grid_constant__ Heads p, Stamp stamp) {
  using Own = Piece<Size>;
  __shared__ float2 of_pairs[Size / 2];
  const KvCache& cache = p.cache;
  const int row = blockIdx.x;
  const RowInfo info = p.rows[row];
  begin_kernel(stamp);
  prefetch_row(row_of(p.queries, row), sizeof(Number) * p.query_heads * Size);
  prefetch_row(row_of(p.keys, row), sizeof(Number) * cache.heads * Size);
  prefetch_row(row_of(p.values, row), sizeof(Number) * cache.heads * Size);
  const int64_t block = block_of(cache, info, info.position, 0);
  compute_turns(p.rope, info, of_pairs);
  if (row == 0) clear_arrivals(p);
  __syncthreads();

  const int pairs = p.rope.pairs, first = Own::index() * 8;
  const int side = first < pairs ? 1 : first < 2 * pairs ? -1 : 0;
  const int other_lane = lane_id() + side * pairs / 8;
  float2 turns[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float2 turn = side ? of_pairs[first + i - (side < 0 ? pairs : 0)] : float2{1, 0};
    turns[i] = {turn.x, side > 0 ? -turn.y : turn.y};
  }
  // Spare lanes of a warp repeat the last head.
  const auto for_each_head = [&](int heads, auto visit) {
    const int own = lane_id() / Own::kLanes;
#pragma unroll 1
    for (int head = warp_id() * 32 / Own::kLanes; head < heads; head += kThreads / Own::kLanes) {
      visit(min(head + own, heads - 1));
    }
  };
  for_each_head(p.query_heads, [&](int head) {
    Own piece(row_as<Number>(p.queries, row) + head * Size, p.query_norm);
    piece.turn(turns, other_lane);
    reinterpret_cast<uint4*>(p.ready_queries + (int64_t{row} * p.query_heads + head) *
                                                   Size)[Own::index()] = piece.bf16();
  });
  for_each_head(cache.heads, [&](int head) {
    Own key(row_as<Number>(p.keys, row) + head * Size, p.key_norm);
    Own value(row_as<Number>(p.values, row) + head * Size, p.value_norm);
    key.turn(turns, other_lane);
    key.store(cache.type, cache.keys, block + head, info.position % kPageTokens);
    value.store(cache.type, cache.values, block + head, info.position % kPageTokens);
  });
}

}  // namespace

bool can_prepare_many(const Heads& p) {
  const KvCache& cache = p.cache;
  return p.ready_queries && p.keys.data && !cache.is_latent && cache.size <= 256 &&
         cache.key_size == cache.size && cache.value_size == cache.size && p.rope.pairs % 8 == 0 &&
         (cache.type == KvType::BF16 || is_bytes(cache.type)) && is_aligned(p.queries) &&
         is_aligned(p.keys) && is_aligned(p.values);
}

void launch_prepare_many(Queue& queue, const Heads& p, int rows, const Work& work) {
  with_form(p.queries, [&]<class Number>(Number) {
    queue.launch(p.cache.size == 64    ? prepare_kernel<Number, 64>
                 : p.cache.size == 128 ? prepare_kernel<Number, 128>
                                       : prepare_kernel<Number, 256>,
                 {dim3(rows), kThreads}, p, work);
  });
}

}  // namespace lanner::cuda
