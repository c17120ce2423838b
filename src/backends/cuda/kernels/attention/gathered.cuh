#pragma once

#include "backends/cuda/kernels/attention/kv.cuh"
#include "backends/cuda/kernels/attention/sparse.h"

// What the kernels of gathered attention share: which queries and keys a block takes. A query's
// bits depend only on the kernel, and on where its keys are cut into spans.

namespace lanner::cuda {

inline constexpr int kFixedSpans = 32, kLeastFixedSpanKeys = 128;  // when deterministic

// Blocks are [KV head][queries][span][run]. A span is whole pages.
struct GatheredLaunch {
  GatheredAttention task;
  int first;  // of the runs in this launch
  int spans;  // the most that any run has
  bool fixed;

  constexpr bool merges() const { return fixed || spans > 1; }

  LANNER_DEVICE QueryTile run_at(int index) const {
    return task.runs.list ? task.runs.list[first + index]
                          : QueryTile{task.first_row + first + index, 1};
  }

  LANNER_DEVICE int keys_of(int row) const {
    const int keys = task.attention.heads.rows[row].position + 1;
    return task.blocks.tokens ? task.blocks.keys_among(keys) : keys;
  }

  // A deterministic run crosses no multiple of kRunRows, so its rows agree on the power of two.
  LANNER_DEVICE int span_keys(const QueryTile& run) const {
    const int keys = keys_of(run.first_row + run.rows - 1);
    if (fixed) return max((1 << (32 - __clz(keys - 1))) / kFixedSpans, kLeastFixedSpanKeys);
    return round_up(ceil_div(keys, spans), kPageTokens);
  }

  // A span's weighted values, then the largest score and the sum that they are relative to.
  LANNER_DEVICE float2* partial_of(int run, int row, int head, int span) const {
    const Heads& heads = task.attention.heads;
    const int64_t query = int64_t{run * task.runs.most_rows + row} * heads.query_heads + head;
    return reinterpret_cast<float2*>(task.partials) +
           (query * spans + span) * ((heads.cache.size + kPartialPadding) / 2);
  }
};

// A block's queries, which go row after row, and the keys [begin, end) of its span.
template <int Queries>
class QueryBlock {
 public:
  LANNER_DEVICE explicit QueryBlock(const GatheredLaunch& launch)
      : launch_(launch),
        p_(launch.task.attention),
        run_(launch.run_at(blockIdx.z)),
        group_(p_.heads.query_heads / p_.heads.cache.heads),
        first_(blockIdx.x / p_.heads.cache.heads * Queries) {
    const int span_keys = launch.span_keys(run_);
    begin = blockIdx.y * span_keys;
    end = min(keys_of(Queries - 1), begin + span_keys);
  }

  LANNER_DEVICE bool is_idle() const { return !exists(0) || begin >= end; }
  LANNER_DEVICE bool exists(int query) const { return first_ + query < run_.rows * group_; }
  LANNER_DEVICE int first_row() const { return run_.first_row; }
  LANNER_DEVICE int kv_head() const { return blockIdx.x % p_.heads.cache.heads; }
  LANNER_DEVICE int keys_of(int query) const { return launch_.keys_of(row_of(query)); }

  // A warp starts bringing a query as bf16. key_place(i) and latent_place(i) give where each piece
  // of its two parts goes. A spare query is left as it is, since no other one depends on it.
  template <int KeySize, int LatentSize, class KeyPlace, class LatentPlace>
  LANNER_DEVICE void fetch(int query, KeyPlace key_place, LatentPlace latent_place) const {
    if (!exists(query)) return;
    const int row = row_of(query), head = head_of(query), lane = lane_id();
    const uint16_t* ready =
        p_.heads.ready_queries + (int64_t{row} * p_.heads.query_heads + head) * KeySize;
    if (lane < KeySize / 8) copy16_async(shared_address(key_place(lane)), ready + lane * 8);

    const Operand& in = launch_.task.value_queries;
    const int size = p_.heads.cache.value_size;
#pragma unroll
    for (int round = 0; round < LatentSize / 256; ++round) {
      const int piece = round * 32 + lane, at = piece * 8;
      if (size % 8 == 0 && at < size) {
        copy16_async(shared_address(latent_place(piece)), element_of(in, row, head * size + at));
        continue;
      }
      auto* to = reinterpret_cast<uint16_t*>(latent_place(piece));
#pragma unroll 1
      for (int i = 0; i < 8; ++i)
        to[i] = at + i < size ? *element_of(in, row, head * size + at + i) : 0;
    }
  }

  // Returns what store() needs, from the base-2 logarithm that a query's weights are relative to,
  // and their sum.
  LANNER_DEVICE float close(int query, float top, float mass) const {
    if (launch_.merges() && exists(query)) partial_of(query)[p_.heads.cache.size / 2] = {top, mass};
    return softmax_factor(-kInfinity, 0, mass);
  }

  // A lane's share of a query's sums, as mma() leaves them: two of every eight from `first_dim`.
  template <int Dims>
  LANNER_DEVICE void store(int query, int first_dim, const float* sums, float factor) const {
    if (!exists(query)) return;
    first_dim += lane_id() % 4 * 2;
    if (launch_.merges()) {
      float2* partial = partial_of(query) + first_dim / 2;
#pragma unroll
      for (int i = 0; i < Dims / 8; ++i) partial[4 * i] = {sums[4 * i], sums[4 * i + 1]};
      return;
    }
    const int row = row_of(query), head = head_of(query), size = p_.heads.cache.value_size;
    if (Dims >= 64 && !p_.out.floats.data && size == p_.heads.cache.size) {  // the usual case
      const Operand& out = p_.out.operand;
#pragma unroll
      for (int i = 0; i < Dims / 8; ++i) {
        uint16_t* in_first_chunk = element_of(out, row, head * size + first_dim + i % 8 * 8);
        *reinterpret_cast<uint32_t*>(in_first_chunk + i / 8 * out.pitch * 64) =
            to_bf16_pair(sums[4 * i] * factor, sums[4 * i + 1] * factor);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < Dims / 8; ++i) {
      store_attended(p_, row, head, first_dim + 8 * i,
                     {sums[4 * i] * factor, sums[4 * i + 1] * factor});
    }
  }

  int begin, end;

 private:
  // Spare queries repeat the run's last row.
  LANNER_DEVICE int row_of(int query) const {
    return run_.first_row + min((first_ + query) / group_, run_.rows - 1);
  }
  LANNER_DEVICE int head_of(int query) const {
    return kv_head() * group_ + (first_ + query) % group_;
  }
  LANNER_DEVICE float2* partial_of(int query) const {
    return launch_.partial_of(blockIdx.z, row_of(query) - run_.first_row, head_of(query),
                              blockIdx.y);
  }

  const GatheredLaunch& launch_;
  const Attention& p_;
  QueryTile run_;
  int group_, first_;
};

struct GatheredKernel {
  void (*function)(GatheredLaunch, Stamp);
  int threads, queries, shared_bytes;
};
// For a latent cache of bf16.
GatheredKernel hopper_latent_kernel();

}  // namespace lanner::cuda
