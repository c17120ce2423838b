#pragma once

#include "backends/cuda/kernels/attention/kv.cuh"
#include "backends/cuda/kernels/e4m3.cuh"

namespace lanner::cuda {

// The keys that any of `rows` rows from `first` sees.
LANNER_DEVICE KeyRange visible_keys(const Attention& p, const RowInfo& first, int rows) {
  const KeyRange keys = visible_keys(p, first);
  return {keys.first,
          p.causal ? causal_end(p, first, rows) : two_way_end(p, first, first.position + rows)};
}

// A warp's online softmax for 16 rows of one head, in the registers of the products around it: a
// lane has rows g and g + 8, and two of every 8 keys.
template <int Keys>
class TileSoftmax {
 public:
  // `first` counts from the tile's first row. Rows past the tile's end repeat its last.
  LANNER_DEVICE TileSoftmax(const Attention& p, const QueryTile& tile, const RowInfo& info,
                            int first, int head)
      : p_(p), tile_(tile), info_(info), first_(first), head_(head), plain_(has_plain_scores(p)) {
    to_log2_ = plain_ ? p.scale * kLog2E : kLog2E;
    if (p.sinks) prefetch_to_l1(p.sinks + head);
    common_ = {visible_keys(p, row_info(first + 15)).first, visible_keys(p, row_info(first)).end};
  }

  // Turns the dot products into probabilities, not yet normalized.
  LANNER_DEVICE void exponentiate(float (&s)[Keys / 2], int first_key) {
    if (!plain_) score(s, first_key);
    if (Keys >= 32 && p_.chosen.data) hide_unchosen(s, first_key);
    if (first_key < common_.first) hide_unseen<false>(s, first_key);
    if (first_key + Keys > common_.end) hide_unseen<true>(s, first_key);
    float most[2] = {-kInfinity, -kInfinity};
#pragma unroll
    for (int i = 0; i < Keys / 2; i += 2)
      most[i / 2 % 2] = fmaxf(most[i / 2 % 2], fmaxf(s[i], s[i + 1]));
    most[0] *= to_log2_, most[1] *= to_log2_;
    rescales_ =
        __any_sync(kAllLanes, most[0] > largest_[0] + kSlack || most[1] > largest_[1] + kSlack);
#pragma unroll
    for (int half = 0; rescales_ && half < 2; ++half) {
      const float next = fmaxf(largest_[half], warp_max<4>(most[half]));
      factors_[half] = next == -kInfinity ? 0 : fast_exp2(largest_[half] - next);
      largest_[half] = next, total_[half] *= factors_[half];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float base = largest_[half] == -kInfinity ? 0 : largest_[half];
#pragma unroll
      for (int i = 2 * half; i < Keys / 2; i += 4) {
        s[i] = fast_exp2(fmaf(s[i], to_log2_, -base));
        s[i + 1] = fast_exp2(fmaf(s[i + 1], to_log2_, -base));
        total_[half] += s[i] + s[i + 1];
      }
    }
  }

  // Brings earlier sums to the scale of the last exponentiate().
  template <int N>
  LANNER_DEVICE void rescale(float (&sums)[N]) const {
    if (!rescales_) return;
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] *= factors_[i / 2 % 2];
  }

  static LANNER_DEVICE void to_operand(const float (&s)[Keys / 2], uint32_t (&a)[Keys / 16][4]) {
#pragma unroll
    for (int i = 0; i < Keys / 4; ++i) a[i / 4][i % 4] = to_bf16_pair(s[2 * i], s[2 * i + 1]);
  }

  template <int N>
  LANNER_DEVICE void store(const float (&sums)[N], int first_dim) const {
    const KvCache& cache = p_.heads.cache;
    if (N % 32 == 0 && cache.value_size == cache.size &&
        !(p_.out.floats.data && p_.out.operand.data)) {
      return store_whole(sums, head_ * cache.size + first_dim);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = final_factor(half);
      if (own_row(half) >= tile_.rows) continue;
#pragma unroll
      for (int i = 2 * half; i < N; i += 4) {
        store_attended(p_, tile_.first_row + own_row(half), head_,
                       first_dim + i / 4 * 8 + lane_id() % 4 * 2,
                       {sums[i] * factor, sums[i + 1] * factor});
      }
    }
  }

  // A whole head, to an operand in its E4M3 form.
  template <int N>
  LANNER_DEVICE void store_e4m3(const float (&sums)[N]) const {
    constexpr int kBlocks = 2 * N / kE4m3Columns;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = final_factor(half);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        store_e4m3_pairs(p_.out.operand, tile_.first_row + own_row(half), head_ * kBlocks + block,
                         own_row(half) < tile_.rows, [&](int i) {
                           const int at = (block * 16 + i) * 4 + 2 * half;
                           return float2{sums[at] * factor, sums[at + 1] * factor};
                         });
      }
    }
  }

 private:
  // With no padding, and to one form, there is nothing to check for each pair.
  template <int N>
  LANNER_DEVICE void store_whole(const float (&sums)[N], int first_column) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = final_factor(half);
      const int row = tile_.first_row + own_row(half), t = lane_id() % 4;
      const bool is_live = own_row(half) < tile_.rows;
      const auto pair = [&](int i) {
        return float2{sums[4 * i + 2 * half] * factor, sums[4 * i + 2 * half + 1] * factor};
      };
      if (p_.out.floats.data) {
        auto* out = reinterpret_cast<float2*>(row_of(p_.out.floats, row) + first_column) + t;
#pragma unroll
        for (int i = 0; i < N / 4; ++i) {
          if (is_live) out[4 * i] = pair(i);
        }
        continue;
      }
      // Neighbouring lanes swap a pair, so that four of them write a whole sector.
#pragma unroll
      for (int i = 0; i < N / 4; i += 2) {
        const uint32_t even = to_bf16_pair(pair(i).x, pair(i).y),
                       odd = to_bf16_pair(pair(i + 1).x, pair(i + 1).y);
        const uint32_t other = __shfl_xor_sync(kAllLanes, t % 2 ? even : odd, 1);
        uint16_t* out = element_of(p_.out.operand, row, i % 8 * 8 + t % 2 * 8 + t / 2 * 4) +
                        int64_t{first_column / 64 + i / 8} * p_.out.operand.pitch * 64;
        if (is_live)
          *reinterpret_cast<uint2*>(out) = t % 2 ? uint2{other, odd} : uint2{even, other};
      }
    }
  }

  LANNER_DEVICE float final_factor(int half) const {
    return softmax_factor(sink_of(p_, head_), largest_[half], warp_sum<4>(total_[half]));
  }
  LANNER_DEVICE int own_row(int half) const { return first_ + lane_id() / 4 + 8 * half; }
  static constexpr int key_offset(int i) { return i / 4 * 8 + i % 2; }

  LANNER_DEVICE RowInfo row_info(int row) const {
    RowInfo info = info_;
    info.position += min(row, tile_.rows - 1);
    return info;
  }

  LANNER_DEVICE void score(float (&s)[Keys / 2], int first_key) const {
    const float slope = p_.slopes ? p_.slopes[head_] : 0;
#pragma unroll
    for (int i = 0; i < Keys / 2; ++i) {
      const int row = min(own_row(i / 2 % 2), tile_.rows - 1);
      s[i] = full_score(p_, s[i], row_info(row), tile_.first_row + row, slope,
                        first_key + lane_id() % 4 * 2 + key_offset(i));
    }
  }

  template <bool Later>
  LANNER_DEVICE void hide_unseen(float (&s)[Keys / 2], int first_key) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const KeyRange keys = visible_keys(p_, row_info(own_row(half)));
      const int own = first_key + lane_id() % 4 * 2, first = keys.first - own, end = keys.end - own;
#pragma unroll
      for (int i = 0; i < Keys / 2; ++i) {
        if (i / 2 % 2 == half && (Later ? key_offset(i) >= end : key_offset(i) < first))
          s[i] = -kInfinity;
      }
    }
  }

  LANNER_DEVICE void hide_unchosen(float (&s)[Keys / 2], int first_key) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile_.first_row + min(own_row(half), tile_.rows - 1);
      const uint32_t* words = p_.chosen.data + (int64_t{row} * p_.chosen.words + first_key / 32);
#pragma unroll
      for (int word = 0; word < Keys / 32; ++word) {
        const uint32_t bits = words[word] >> lane_id() % 4 * 2;
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          if (i / 2 % 2 == half && !(bits >> key_offset(i) & 1)) s[word * 16 + i] = -kInfinity;
        }
      }
    }
  }

  const Attention& p_;
  QueryTile tile_;
  RowInfo info_;  // of the tile's first row
  int first_, head_;
  bool plain_;
  float to_log2_;
  KeyRange common_;  // seen by all 16 rows
  // Base-2 scores may pass `largest_` by kSlack, so that the sums are seldom rescaled.
  static constexpr float kSlack = 8;
  float largest_[2] = {-kInfinity, -kInfinity}, total_[2] = {}, factors_[2];
  bool rescales_;
};

// The address of a piece of the tile's `row`-th query.
template <int Size>
LANNER_DEVICE const uint16_t* query_piece(const Heads& p, const QueryTile& tile, int row, int head,
                                          int piece) {
  const int64_t index = int64_t{tile.first_row + min(row, tile.rows - 1)} * p.query_heads + head;
  return p.ready_queries + index * Size + piece * 8;
}

}  // namespace lanner::cuda
