#pragma once

#include <algorithm>

#include "backends/cuda/kernels/queue.h"
#include "backends/cuda/kernels/values.h"
#include "program/limits.h"
#include "program/step.h"

// Queries, keys, values and probabilities are bf16 on the tensor cores, or in an E4m3Strand f16.
// The rest is float32.

namespace lanner::cuda {

inline constexpr int kPageTokens = 64;

// Heads are padded with zeros to a size that has kernels.
constexpr int padded_head_size(int size) {
  return size <= 64 ? 64 : size <= 128 ? 128 : size <= 256 ? 256 : kMaxHeadSize;
}

// A latent is padded to kMaxHeadSize, and the key beside it to this.
inline constexpr int kLatentKeySize = 64;

// Keys or values, as [page][head] blocks of kPageTokens x size. A block is already in the swizzled
// form that tensor cores read, so one plain copy brings it to shared memory. Every element is
// finite, even in unused pages, so a kernel may read past a sequence's end and weigh it by zero.
struct KvPool {
  uint8_t* data;
  float* scales;  // for bytes: [page][head][token]
};

struct KvCache {
  KvPool keys, values;
  const int* pages;  // the groups' tables, interleaved
  int groups;
  KvType type;
  int heads, size;
  int key_size, value_size;  // without padding
  bool is_latent;

  constexpr int padded_key_size() const { return is_latent ? kLatentKeySize : size; }
};

struct RopeTable {
  const float* frequencies = nullptr;
  int pairs = 0;
  float factor = 1;
  bool has_axes = false;  // they follow the frequencies
};

// Projections on their way to attention. Any of the three may be absent.
struct Heads {
  const RowInfo* rows;
  Floats queries, keys, values;
  int query_heads;
  RmsNorm query_norm, key_norm, value_norm;
  RopeTable rope;
  KvCache cache;
  uint16_t* ready_queries;  // bf16 [row][head][padded key], for tiles and runs; may be null
  unsigned* arrivals;       // kMostArrivals counters for batch attention, to clear; may be null
};
inline constexpr int kMostArrivals = 2048;

// Normalizes and turns the heads, writes the cache and fills ready_queries.
void launch_prepare_heads(Queue& queue, const Heads& heads, int rows);
// Its kernel for many rows, whose norms add in another order.
bool can_prepare_many(const Heads& heads);
void launch_prepare_many(Queue& queue, const Heads& heads, int rows, const Work& work);

// A Rope op on its own.
struct Rotation {
  const RowInfo* rows;
  Floats in, out;
  int width, head_size;
  RopeTable rope;
};
void launch_rotation(Queue& queue, const Rotation& rotation, int rows);

// Consecutive rows of one sequence.
inline constexpr int kQueryTileRows = 128;
struct QueryTile {
  int first_row, rows;
};

// For each row, a bit for each key that it may see.
struct KeyBits {
  uint32_t* data = nullptr;
  int words = 0;  // of a row; a multiple of 4
};

struct Attention {
  Heads heads;
  float scale, softcap;
  int window;
  bool causal, sees_spans;
  const float *slopes, *sinks;
  Floats mask;
  // An operand only with no norm and no padding. Only batch attention and Hopper's tiles write its
  // E4M3 form, for heads of 128 or 256 and with no floats beside it.
  Target out;
  KeyBits chosen;  // only for tiles, with heads of at most 256
};

// Short stretches of sequences, whose rows share their reads of the cache. One that crosses no
// multiple of kRunRows positions gives each row the bits that it would get alone.
inline constexpr int kRunRows = 16;
struct Runs {
  const QueryTile* list = nullptr;  // null for each row alone
  int count = 0;
  int most_rows = 1;   // no run has more, but those of prompts
  int of_prompts = 0;  // so many, at the end, are of sequences with many rows in this step
};

// For decode, drafts, and any row that must not depend on its batch. Runs of one row can prepare
// their own queries from floats, and write their keys if those are given.
struct RowAttention {
  Attention attention;
  Runs runs;
  int longest;  // no row sees more keys
  float* partials;
  bool before_tiles = false;  // see TileAttention::after_rows
};
inline constexpr int kAttentionSplits = 2048;
constexpr int64_t partial_floats(int query_heads, int size) {
  return std::max(int64_t{kAttentionSplits} * query_heads * (size + 2),
                  int64_t{kMostArrivals} * 16 * (std::min(size, 256) + 16));
}
void launch_row_attention(Queue& queue, const RowAttention& attention, const Work& work);

// For many decodes, or for fewer `beside_tiles`. It needs ready queries and cleared arrivals.
bool suits_batch_attention(const Queue& queue, const RowAttention& attention, bool beside_tiles);
void launch_batch_attention(Queue& queue, const RowAttention& attention, const Work& work);

// A block for each tile and query head: for prefill.
struct TileAttention {
  Attention attention;
  const QueryTile* tiles;
  int tile_count;
  // On Hopper: it follows batch attention that is `before_tiles`, and runs beside that.
  bool after_rows = false;
};
void launch_tile_attention_portable(Queue& queue, const TileAttention& attention, const Work& work);
inline bool has_hopper_tiles(const Card& card, const KvCache& cache) {
  return card.hopper && (cache.type == KvType::BF16 || is_bytes(cache.type)) && cache.size <= 256;
}
void launch_tile_attention_hopper(Queue& queue, const TileAttention& attention, const Work& work);

// Entries of the step's page table.
struct PageRange {
  int first = 0, count = 0;
};
constexpr int64_t widened_page_bytes(const KvCache& cache) {
  return int64_t{4} * cache.heads * kPageTokens * cache.size + 4;
}
// Copies those pages of a cache of bytes into `room`, and returns them as a bf16 cache.
KvCache launch_widen_pages(Queue& queue, const KvCache& cache, PageRange pages, uint8_t* room);

// Calls visit(std::integral_constant<int, size>).
template <class Visit>
void with_head_size(int size, Visit&& visit) {
  switch (size) {
    case 64: return visit(std::integral_constant<int, 64>{});
    case 128: return visit(std::integral_constant<int, 128>{});
    case 256: return visit(std::integral_constant<int, 256>{});
    default: return visit(std::integral_constant<int, kMaxHeadSize>{});
  }
}

}  // namespace lanner::cuda
