#pragma once

#include <cuda_fp16.h>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/values.cuh"

// Reading and writing the cache, and preparing a head for it.

namespace lanner::cuda {

// The index of a piece of 8 elements in a block of [tokens x Size]: atoms of 8 tokens by 64
// elements lie side by side, and within one, a token's pieces are permuted by its number.
template <int Size>
LANNER_DEVICE int piece_index(unsigned token, unsigned piece) {
  return token / 8 * Size + piece / 8 * 64 + token % 8 * 8 + (piece % 8 ^ token % 8);
}

LANNER_DEVICE int64_t block_of(const KvCache& cache, const RowInfo& row, int position, int head) {
  const int page = cache.pages[(row.first_page + position / kPageTokens) * cache.groups];
  return int64_t{page} * cache.heads + head;
}

// The keys [first, end) that a row sees.
struct KeyRange {
  int first, end;
};
LANNER_DEVICE KeyRange visible_keys(const Attention& p, const RowInfo& row) {
  return {p.window ? max(0, row.position - p.window + 1) : 0,
          p.causal ? row.position + 1 : row.end_position};
}

// Most layers need only the scale, which kernels fold into the exponential.
LANNER_DEVICE bool has_plain_scores(const Attention& p) {
  return p.softcap == 0 && !p.slopes && !p.mask.data && p.scale > 0;
}

LANNER_DEVICE float full_score(const Attention& p, float dot, const RowInfo& info, int row,
                               float slope, int key) {
  float score = dot * p.scale;
  if (p.softcap != 0) {
    const float growth = fast_exp2(score * __fdividef(2 * kLog2E, p.softcap));
    score = p.softcap - __fdividef(2 * p.softcap, growth + 1);  // softcap * tanh(score / softcap)
  }
  score = fmaf(slope, static_cast<float>(key - info.position), score);
  if (p.mask.data && key >= info.first_position && key < info.end_position) {
    score += row_of(p.mask, row)[key - info.first_position];
  }
  return score;
}

// 1 / the softmax's denominator. `largest` is the base-2 logarithm that the sum is relative to.
LANNER_DEVICE float softmax_factor(const Attention& p, int head, float largest, float sum) {
  if (p.sinks && sum > 0) sum += exp2f(p.sinks[head] * kLog2E - largest);
  return sum > 0 ? 1 / sum : 0;
}

// Stores elements `dim` and `dim` + 1 of a head's result; `dim` is even.
LANNER_DEVICE void store_attended(const Attention& p, int row, int head, int dim, float2 y) {
  const int size = p.heads.cache.value_size, column = head * size + dim;
  if (dim >= size) return;
  if (p.out.operand.data) {
    *reinterpret_cast<uint32_t*>(element_of(p.out.operand, row, column)) = to_bf16_pair(y.x, y.y);
  }
  if (p.out.floats.data) {
    float* out = row_of(p.out.floats, row) + column;
    out[0] = y.x;
    if (dim + 1 < size) out[1] = y.y;
  }
}

// Two signed bytes, at bits 0 and 16, as bf16; see Layout::Int8.
LANNER_DEVICE uint32_t bytes_to_bf16(uint32_t bytes) {
  return bits_of(__hsub2_rn(pair_of(mask_or(bytes, 0x007f007f, 0x43004300)),
                            pair_of(mask_or(bytes, 0x00800080, 0x43004300))));
}

// A word of Q8 holds elements 0, 2, 1, 3, so that a shift yields the second pair. Not yet scaled.
LANNER_DEVICE uint4 widen(uint2 bytes) {
  return {bytes_to_bf16(bytes.x), bytes_to_bf16(bytes.x >> 8), bytes_to_bf16(bytes.y),
          bytes_to_bf16(bytes.y >> 8)};
}

// A piece of an f16 or f32 pool, as bf16.
LANNER_DEVICE uint4 load_converted(KvType type, const uint8_t* pool, int64_t piece) {
  if (type == KvType::F32) {
    const float4* at = reinterpret_cast<const float4*>(pool) + 2 * piece;
    const float4 a = __ldcg(at), b = __ldcg(at + 1);
    return {to_bf16_pair(a.x, a.y), to_bf16_pair(a.z, a.w), to_bf16_pair(b.x, b.y),
            to_bf16_pair(b.z, b.w)};
  }
  const auto convert = [](uint32_t bits) {
    const float2 pair = __half22float2(*reinterpret_cast<__half2*>(&bits));
    return to_bf16_pair(pair.x, pair.y);
  };
  const uint4 halves = __ldcg(reinterpret_cast<const uint4*>(pool) + piece);
  return {convert(halves.x), convert(halves.y), convert(halves.z), convert(halves.w)};
}

// The block fills `turns` with the scaled cosine and sine of each pair's angle.
LANNER_DEVICE void compute_turns(const RopeTable& rope, int position, float2* turns) {
  for (int i = threadIdx.x; i < rope.pairs; i += blockDim.x) {
    // Reduced in double precision: the library's own reduction of large angles needs a stack.
    const double cycles = static_cast<float>(position) * rope.frequencies[i] * 0.15915494309189535;
    float sine, cosine;
    sincospif(2 * static_cast<float>(cycles - rint(cycles)), &sine, &cosine);
    turns[i] = {cosine * rope.factor, sine * rope.factor};
  }
}

// One head, held by a warp: lane l has elements 64i + 2l and the next.
template <int Size>
class Head {
 public:
  // Turns the first 2 * `pairs` elements.
  LANNER_DEVICE Head(const float* in, int size, const RmsNorm& norm, const float2* turns,
                     int pairs) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int at = element(i), partner = at < pairs ? at + pairs : at - pairs;
      float own = at < size ? in[at] : 0, other = at < 2 * pairs ? in[partner] : 0;
      squares = fmaf(own, own, squares);
      if (norm.gain) {
        if (at < size) own *= norm.gain[at];
        if (at < 2 * pairs) other *= norm.gain[partner];
      }
      if (at < 2 * pairs) {
        const float2 turn = turns[min(at, partner)];
        own = fmaf(own, turn.x, other * (at < pairs ? -turn.y : turn.y));
      }
      x_[i] = own;
    }
    if (!norm.on) return;
    const float factor = rms_factor(warp_sum(squares), size, norm.epsilon);
#pragma unroll
    for (float& x : x_) x *= factor;
  }

  LANNER_DEVICE void store_bf16(uint16_t* out) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      *reinterpret_cast<uint32_t*>(out + element(i)) = to_bf16_pair(x_[i], x_[i + 1]);
    }
  }

  LANNER_DEVICE void store(KvType type, const KvPool& pool, int64_t block, int token) {
    const float limit = type == KvType::F16 ? 65504 : 1e38F;
    float largest = 0;
#pragma unroll
    for (float& x : x_) {
      x = fminf(fmaxf(x, -limit), limit);  // a NaN too becomes finite
      largest = fmaxf(largest, fabsf(x));
    }
    float to_code = 0;
    if (type == KvType::Q8) {
      largest = warp_max(largest);
      to_code = largest > 1e-30F ? 127 / largest : 0;
      if (lane_id() == 0) pool.scales[block * kPageTokens + token] = largest / 127;
    }
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const int64_t pair =
          (block * (kPageTokens * Size / 8) + piece_index<Size>(token, element(i) / 8)) * 4 +
          lane_id() % 4;
      if (type == KvType::BF16) {
        reinterpret_cast<uint32_t*>(pool.data)[pair] = to_bf16_pair(x_[i], x_[i + 1]);
      } else if (type == KvType::F16) {
        reinterpret_cast<__half2*>(pool.data)[pair] = __floats2half2_rn(x_[i], x_[i + 1]);
      } else if (type == KvType::F32) {
        reinterpret_cast<float2*>(pool.data)[pair] = {x_[i], x_[i + 1]};
      } else {
        uint8_t* out = pool.data + pair / 2 * 4 + pair % 2;
        out[0] = __float2int_rn(x_[i] * to_code);
        out[2] = __float2int_rn(x_[i + 1] * to_code);
      }
    }
  }

 private:
  static constexpr int kCount = Size / 32;
  static LANNER_DEVICE int element(int i) { return i / 2 * 64 + lane_id() * 2 + i % 2; }

  float x_[kCount];
};

template <int Size>
LANNER_DEVICE Head<Size> query_head(const Heads& p, int row, int head, const float2* turns) {
  return {row_of(p.queries, row) + head * p.cache.key_size, p.cache.key_size, p.query_norm, turns,
          p.rope.pairs};
}

// A warp writes a head of keys, or of values, to a block of the cache.
template <int Size>
LANNER_DEVICE void write_head(const Heads& p, bool is_value, int row, int head, int64_t block,
                              int position, const float2* turns) {
  const int size = is_value ? p.cache.value_size : p.cache.key_size;
  Head<Size>(row_of(is_value ? p.values : p.keys, row) + head * size, size,
             is_value ? p.value_norm : p.key_norm, turns, is_value ? 0 : p.rope.pairs)
      .store(p.cache.type, is_value ? p.cache.values : p.cache.keys, block, position % kPageTokens);
}

}  // namespace lanner::cuda
