#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "backends/cuda/kernels/attention/attention.h"
#include "backends/cuda/kernels/values.cuh"
#include "quant/e4m3.h"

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

// The end of those that `rows` causal rows from `first` see. No span starts after the first of
// them.
LANNER_DEVICE int causal_end(const Attention& p, const RowInfo& first, int rows) {
  return max(first.position + rows, p.sees_spans ? first.span_end : 0);
}

// The same for attention that is not causal, of rows before position `end`.
LANNER_DEVICE int two_way_end(const Attention& p, const RowInfo& first, int end) {
  return p.window ? min(first.end_position, end - 1 + p.window) : first.end_position;
}

LANNER_DEVICE KeyRange visible_keys(const Attention& p, const RowInfo& row) {
  return {p.window ? max(0, row.position - p.window + 1) : 0,
          p.causal ? causal_end(p, row, 1) : two_way_end(p, row, row.position + 1)};
}

// Most layers need only the scale, which kernels fold into the exponential.
constexpr bool has_plain_scores(const Attention& p) {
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

// As a base-2 logarithm.
LANNER_DEVICE float sink_of(const Attention& p, int head) {
  return p.sinks ? p.sinks[head] * kLog2E : -kInfinity;
}

// 1 / the softmax's denominator. `largest` is the base-2 logarithm that the sum is relative to.
LANNER_DEVICE float softmax_factor(float sink, float largest, float sum) {
  return sum > 0 ? __fdividef(1, sum + fast_exp2(sink - largest)) : 0;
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

// Two signed bytes, at bits 0 and 16, as bf16: 128 + the low seven bits, less 128 or 256.
LANNER_DEVICE uint32_t bytes_to_bf16(uint32_t bytes) {
  return bits_of(__hsub2_rn(pair_of(mask_or(bytes, 0x007f007f, 0x43004300)),
                            pair_of(mask_or(bytes, 0x00800080, 0x43004300))));
}

// Two E4M3 bytes, which the selector spreads with their signs, as bf16 that are 2^120 too small.
LANNER_DEVICE uint32_t e4m3_to_tiny(uint32_t low, uint32_t high, uint32_t selector) {
  return pick_bytes(low, high, selector) << 4 & 0x87f087f0;
}

LANNER_DEVICE uint4 e4m3_to_tiny(uint2 bytes) {
  return {e4m3_to_tiny(bytes.x, 0, 0xa280), e4m3_to_tiny(bytes.x, 0, 0xb391),
          e4m3_to_tiny(bytes.y, 0, 0xa280), e4m3_to_tiny(bytes.y, 0, 0xb391)};
}

LANNER_DEVICE uint4 times(uint4 piece, uint32_t scales) {
  const auto scaled = [&](uint32_t pair) {
    return bits_of(__hmul2_rn(pair_of(pair), pair_of(scales)));
  };
  return {scaled(piece.x), scaled(piece.y), scaled(piece.z), scaled(piece.w)};
}

// A word of bytes holds elements 0, 2, 1, 3, so that a shift yields the second pair. Not yet
// scaled.
LANNER_DEVICE uint4 widen(KvType type, uint2 bytes) {
  if (type == KvType::FP8) return times(e4m3_to_tiny(bytes), 0x7b807b80);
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

// A piece of a pool of any type but bf16, as bf16. `token` counts through the whole pool.
LANNER_DEVICE uint4 load_piece(KvType type, const KvPool& pool, int64_t piece, int64_t token) {
  if (!is_bytes(type)) return load_converted(type, pool.data, piece);
  const float scale = __ldcg(pool.scales + token);
  return times(widen(type, __ldcg(reinterpret_cast<const uint2*>(pool.data) + piece)),
               to_bf16_pair(scale, scale));
}

// The block fills `turns` with the scaled cosine and sine of each pair's angle.
LANNER_DEVICE void compute_turns(const RopeTable& rope, const RowInfo& row, float2* turns) {
  for (int i = threadIdx.x; i < rope.pairs; i += blockDim.x) {
    const float axis = rope.has_axes ? rope.frequencies[rope.pairs + i] : 0;
    const int position = axis == 0 ? row.rope_time : axis == 1 ? row.rope_row : row.rope_column;
    // Reduced in double precision: the library's own reduction of large angles needs a stack.
    const double cycles = static_cast<float>(position) * rope.frequencies[i] * 0.15915494309189535;
    float sine, cosine;
    sincospif(2 * static_cast<float>(cycles - rint(cycles)), &sine, &cosine);
    turns[i] = {cosine * rope.factor, sine * rope.factor};
  }
}

// Element `at` of a head, after rope.
LANNER_DEVICE float turned(const float* head, int at, const float2* turns, int pairs) {
  if (at >= 2 * pairs) return head[at];
  if (at < pairs) return fmaf(head[at], turns[at].x, -head[at + pairs] * turns[at].y);
  return fmaf(head[at], turns[at - pairs].x, head[at - pairs] * turns[at - pairs].y);
}

LANNER_DEVICE void clear_arrivals(const Heads& p) {
  for (int i = threadIdx.x; p.arrivals && i < kMostArrivals; i += blockDim.x) p.arrivals[i] = 0;
}

// A NaN too becomes finite. FP8's limit keeps its scale finite where a Strand raises it.
LANNER_DEVICE float storable(KvType type, float x) {
  const float limit = type == KvType::F16 ? 65504 : type == KvType::FP8 ? 1e10F : 1e38F;
  return fminf(fmaxf(x, -limit), limit);
}

// Of a head in a cache of bytes, whose largest magnitude is given.
struct ByteScale {
  bool is_fp8;
  float scale, to_code;

  LANNER_DEVICE ByteScale(KvType type, float largest)
      : is_fp8(type == KvType::FP8),
        scale(is_fp8 ? fp8_cache_scale(largest) : largest / 127),
        to_code(largest > 1e-30F ? (is_fp8 ? 1 / scale : 127 / largest) : 0) {}

  // To two bytes.
  LANNER_DEVICE uint32_t round(float low, float high) const {
    low *= to_code, high *= to_code;
    if (is_fp8) return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
    return (__float2int_rn(low) & 255) | (__float2int_rn(high) & 255) << 8;
  }
};

// One head, held by a warp: lane l has elements 64i + 2l and the next.
template <int Size>
class Head {
 public:
  // Turns the first 2 * `pairs` elements.
  template <class Number>
  LANNER_DEVICE Head(const Number* in, int size, const RmsNorm& norm, const float2* turns,
                     int pairs) {
    const auto partner = [&](int at) { return at < pairs ? at + pairs : at - pairs; };
    float others[kCount], squares = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      x_[i] = element(i) < size ? float{in[element(i)]} : 0;
      others[i] = element(i) < 2 * pairs ? float{in[partner(element(i))]} : 0;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) squares = fmaf(x_[i], x_[i], squares);
    if (norm.gain) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        x_[i] *= element(i) < size ? norm.gain[element(i)] : 0;
        others[i] *= element(i) < 2 * pairs ? norm.gain[partner(element(i))] : 0;
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int at = element(i);
      const float2 turn = at < 2 * pairs ? turns[min(at, partner(at))] : float2{1, 0};
      x_[i] = fmaf(x_[i], turn.x, others[i] * (at < pairs ? -turn.y : turn.y));
    }
    if (!norm.on) return;
    const float factor = rms_factor(warp_sum(squares), size, norm.epsilon);
#pragma unroll
    for (int i = 0; i < kCount; ++i) x_[i] *= factor;
  }

  LANNER_DEVICE void store_bf16(uint16_t* out) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      *reinterpret_cast<uint32_t*>(out + element(i)) = to_bf16_pair(x_[i], x_[i + 1]);
    }
  }

  LANNER_DEVICE void store(KvType type, const KvPool& pool, int64_t block, int token) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) x_[i] = storable(type, x_[i]);
    const int64_t first =
        (block * (kPageTokens * Size / 8) + piece_index<Size>(token, lane_id() / 4)) * 4 +
        lane_id() % 4;
    // Calls store(index of the pair in the pool, the pair). Atoms are 256 pairs apart.
    const auto for_each_pair = [&](auto store) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) store(first + i * 128, float2{x_[i], x_[i + 1]});
    };
    if (type == KvType::BF16) {
      for_each_pair([&](int64_t at, float2 x) {
        reinterpret_cast<uint32_t*>(pool.data)[at] = to_bf16_pair(x.x, x.y);
      });
    } else if (type == KvType::F16) {
      for_each_pair([&](int64_t at, float2 x) {
        reinterpret_cast<__half2*>(pool.data)[at] = __float22half2_rn(x);
      });
    } else if (type == KvType::F32) {
      for_each_pair([&](int64_t at, float2 x) { reinterpret_cast<float2*>(pool.data)[at] = x; });
    } else {
      float largest = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) largest = fmaxf(largest, fabsf(x_[i]));
      const ByteScale scale(type, warp_max(largest));
      if (lane_id() == 0) pool.scales[block * kPageTokens + token] = scale.scale;
      for_each_pair([&](int64_t at, float2 x) {
        uint8_t* out = pool.data + (at >> 1) * 4 + (at & 1);
        const uint32_t two = scale.round(x.x, x.y);
        out[0] = two, out[2] = two >> 8;
      });
    }
  }

 private:
  static constexpr int kCount = Size / 32;
  static LANNER_DEVICE int element(int i) { return i / 2 * 64 + lane_id() * 2 + i % 2; }

  float x_[kCount];
};

template <int Size, class Number = float>
LANNER_DEVICE Head<Size> query_head(const Heads& p, int row, int head, const float2* turns) {
  return {row_as<Number>(p.queries, row) + head * p.cache.key_size, p.cache.key_size, p.query_norm,
          turns, p.rope.pairs};
}

// A warp writes a head of keys, or of values, to a block of the cache.
template <int Size, class Number = float>
LANNER_DEVICE void write_head(const Heads& p, bool is_value, int row, int head, int64_t block,
                              int position, const float2* turns) {
  const int size = is_value ? p.cache.value_size : p.cache.key_size;
  Head<Size>(row_as<Number>(is_value ? p.values : p.keys, row) + head * size, size,
             is_value ? p.value_norm : p.key_norm, turns, is_value ? 0 : p.rope.pairs)
      .store(p.cache.type, is_value ? p.cache.values : p.cache.keys, block, position % kPageTokens);
}

}  // namespace lanner::cuda
