// Attention over one span of one KV head. Keys lie with a token in each lane and values with a
// column in each, so both products are the same tile of queries, and neither sums across lanes.

#include "backends/cpu/kernels/entry_points.h"
#include "backends/cpu/kernels/kv_forms.h"
#include "backends/cpu/kernels/math.h"
#include "backends/cpu/kernels/tiles.h"

namespace lanner::cpu::LANNER_ISA {
namespace {

constexpr float kLowest = -3e38F;
constexpr int kLeadPages = 2;

template <KvForm T>
LANNER_INLINE Floats widen(const std::byte* elements) {
  if constexpr (T == KvForm::F32) return load(elements);
  if constexpr (T == KvForm::F16) return load_f16(elements);
  if constexpr (T == KvForm::BF16) return as<Floats>(load_uint16(elements) << 16);
  if constexpr (T == KvForm::FP8) return load_e4m3(elements);
  return to_floats(load_int8(elements));
}

// Adds a lane's terms to each sum: those at cached(v), times scale(v) if scaled, times the four
// bytes number `index` of factors(r).
template <KvForm T, class Tile, class Cached, class Scale, class Factors>
LANNER_INLINE void add_terms(Tile& tile, Cached cached, Scale scale, Factors factors,
                             int64_t index) {
  const auto factor = [&](int r) { return static_cast<const float*>(factors(r)) + index; };
  if constexpr (T == KvForm::Pairs) {
    tile.add_pairs([&](int v) { return load<Words>(cached(v)); },
                   [&](int r) { return load<int32_t>(factor(r)); });
  } else {
    tile.add(
        [&](int v) {
          const Floats terms = widen<T>(cached(v));
          return has_scales(T) ? terms * scale(v) : terms;
        },
        [&](int r) { return *factor(r); });
  }
}

// Walks a span's keys, its values, and then the next span's keys, a little ahead of their use.
class PagePrefetcher {
 public:
  void start(const Span& span) {
    const auto add = [&](const std::byte* page, int bytes) {
      if (page) pieces_[count_++] = {page, page + bytes};
    };
    const HeadLayout& layout = *span.layout;
    for (const HeadPage& page : span.pages) add(page.keys, layout.key_bytes);
    for (const HeadPage& page : span.pages) add(page.values, layout.value_bytes);
    for (const HeadPage& page : span.next_pages) add(page.keys, layout.key_bytes);
    next_ = kLeadPages;
    turn_page();
  }

  // Where to fetch the next `bytes` from. With nothing left, somewhere that is in the cache.
  LANNER_INLINE const std::byte* take(int64_t bytes, const std::byte* cached) {
    const std::byte* begin = left_.begin;
    if (!begin) return cached;
    left_.begin += bytes;
    if (left_.begin >= left_.end) turn_page();
    return begin;
  }

 private:
  struct Piece {
    const std::byte *begin, *end;
  };

  LANNER_INLINE void turn_page() { left_ = next_ < count_ ? pieces_[next_++] : Piece{}; }

  Piece left_ = {};
  int next_ = 0, count_ = 0;
  Piece pieces_[3 * kSpanPages];
};

// Tokens, counted from the start of the span.
struct Range {
  int begin, end;
};

using Scores = float[kSpanTokens];

// A tile's width. With few queries, two vectors would leave too few sums to fill the pipelines.
template <int Rows>
constexpr int kVectors = Rows <= 3 ? 4 : kPanelStrips;
template <int Rows>
constexpr int kColumns = kVectors<Rows> * kLanes;

// Scores kColumns<Rows> keys from `first` on. Those outside `seen` get any value.
template <KvForm T, int Rows>
[[gnu::noinline]] void score_keys(const Span& span, const Query* queries, int first, Range seen,
                                  Scores* scores, PagePrefetcher& prefetcher) {
  constexpr int kColumnBytes = kPageTokens * kLaneBytes<T>;
  const HeadLayout& layout = *span.layout;
  const std::byte *keys[kVectors<Rows>], *scales[kVectors<Rows>];
  LANNER_UNROLL for (int v = 0; v < kVectors<Rows>; ++v) {
    const unsigned token = min(max(first + v * kLanes, seen.begin), seen.end - 1) & -kLanes;
    const std::byte* page = span.pages[token / kPageTokens].keys;
    keys[v] = page + token % kPageTokens * kLaneBytes<T>;
    scales[v] = page + layout.key_scales_at + token % kPageTokens * sizeof(float);
  }
  FloatTile<Rows, kVectors<Rows>> tile;
  tile.clear();
  const int columns = (layout.key_size + kLaneTerms<T> - 1) / kLaneTerms<T>;
  for (int64_t column = 0; column < columns;) {
    constexpr int kStepBytes = kColumns<Rows> * kLaneBytes<T>;
    const int64_t scales_at = column / kGroupColumns * kPageTokens * sizeof(float);
    const int64_t end = min<int64_t>(column + kGroupColumns / kLaneTerms<T>, columns);
    const std::byte* ahead = prefetcher.take((end - column) * kStepBytes, keys[0]);
    do {
      fetch<kStepBytes>(ahead);
      add_terms<T>(
          tile, [&](int v) { return keys[v] + column * kColumnBytes; },
          [&](int v) { return load(scales[v] + scales_at); },
          [&](int r) { return queries[r].values; }, column);
    } while (++column != end);
  }
  const float scale = span.scale;
  tile.for_each(
      [&](Floats sum, int r, int v) { store(sum * scale, scores[r] + first + v * kLanes); });
}

// Adds a latent's share of the scores. Values have a column in each lane, so these sums do cross
// the lanes.
template <KvForm T, int Rows>
[[gnu::noinline]] void score_values(const Span& span, const Query* queries, Range seen,
                                    Scores* scores) {
  constexpr int kTokens = kRegisters / 8;
  const HeadLayout& layout = *span.layout;
  for (int first = seen.begin / kTokens * kTokens; first < seen.end; first += kTokens) {
    const std::byte* page = span.pages[first / kPageTokens].values;
    const int64_t slot = first % kPageTokens, stride = layout.value_stride * element_bytes(T);
    const auto* scales =
        reinterpret_cast<const float*>(page + layout.value_scales_at) + slot * layout.value_groups;
    FloatTile<Rows, kTokens> tile;
    tile.clear();
    for (int column = 0; column < layout.value_size; column += kLanes) {
      Floats values[kTokens];
      LANNER_UNROLL for (int t = 0; t < kTokens; ++t) {
        const std::byte* at = page + (slot + t) * stride + column * element_bytes(T);
        __builtin_prefetch(at + kTokens * stride);
        values[t] = widen<T>(at);
        if constexpr (has_scales(T)) {
          values[t] *= scales[t * layout.value_groups + column / kGroupColumns];
        }
      }
      LANNER_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats query = load(queries[r].for_values + column);
        LANNER_UNROLL for (int t = 0; t < kTokens; ++t) {
          tile.sums[r][t] = mul_add(values[t], query, tile.sums[r][t]);
        }
      }
    }
    tile.for_each(
        [&](Floats sum, int r, int t) { scores[r][first + t] += sum_lanes(sum) * span.scale; });
  }
}

// Paired weights are bf16, and so take the first half of the scores' room.
template <bool Paired>
LANNER_INLINE void store_weights(Floats weights, float* scores, int token) {
#ifdef LANNER_ISA_AVX512
  if (Paired) return store_for_dot_bf16(weights, scores + token / 2);
#endif
  store(weights, scores + token);
}

// Turns the scores in `seen` into weights, which are 0 for keys that this query does not see.
template <bool Paired>
void weigh_scores(const Span& span, const Query& query, Range seen, float* scores, float* part) {
  const int begin = seen.begin / kLanes * kLanes, end = (seen.end + kLanes - 1) / kLanes * kLanes;
  if (span.softcap != 0) {
    for (int i = begin; i < end; i += kLanes)
      store(softcap(load(scores + i), span.softcap), scores + i);
  }
  if (query.slope != 0) {
    for (int i = begin; i < end; i += kLanes) {
      const Floats distance = to_floats(lane_indices() + (span.position + i - query.position));
      store(mul_add(splat(query.slope), distance, load(scores + i)), scores + i);
    }
  }
  if (query.mask) {
    const int origin = span.mask_position - span.position;
    for (int i = max(begin, origin); i < min(end, origin + span.mask_width); ++i) {
      scores[i] += query.mask[i - origin];
    }
  }
  const Range own = {query.first_key - span.position, query.end_key - span.position};
  Floats largest = splat(kLowest);
  for (int i = begin; i < end; i += kLanes) {
    Floats score = load(scores + i);
    if (i < own.begin || i + kLanes > own.end) {
      const Ints token = lane_indices() + i;
      score = (token >= own.begin) & (token < own.end) ? score : splat(-__builtin_inff());
      store(score, scores + i);
    }
    largest = max(largest, score);
  }
  const float top = max_lane(largest);
  Floats total = {};
  for (int i = begin; i < end; i += kLanes) {
    const Floats weight = exp(load(scores + i) - top);
    total += weight;
    store_weights<Paired>(weight, scores, i);
  }
  part[kPartLargest] = top;
  part[kPartTotal] = sum_lanes(total);
}

// Sums `Vectors` vectors of the values' columns, from `column` on.
template <KvForm T, int Rows, int Vectors>
[[gnu::noinline]] void sum_values(const Span& span, const Scores* weights, Range seen, int column,
                                  bool resumes, FloatRows parts, PagePrefetcher& prefetcher) {
  const HeadLayout& layout = *span.layout;
  const int64_t stride = layout.value_stride * kLaneBytes<T>;
  const auto place = [&](int r, int v) { return parts[r] + kPartValues + column + v * kLanes; };
  FloatTile<Rows, Vectors> tile;
  tile.for_each([&](Floats& sum, int r, int v) { sum = resumes ? load(place(r, v)) : Floats{}; });
  // A step is a token, or a pair of them.
  constexpr int kPageSteps = kPageTokens / kLaneTerms<T>;
  const int steps = (seen.end + kLaneTerms<T> - 1) / kLaneTerms<T>;
  for (int64_t step = seen.begin / kLaneTerms<T>; step < steps;) {
    constexpr int kStepBytes = Vectors * kLanes * kLaneBytes<T>;
    const std::byte* page = span.pages[static_cast<unsigned>(step) / kPageSteps].values;
    const int64_t slot = step & (kPageSteps - 1);
    const std::byte* values = page + slot * stride + column * kLaneBytes<T>;
    const auto* scales = reinterpret_cast<const float*>(page + layout.value_scales_at) +
                         slot * layout.value_groups + column / kGroupColumns;
    const int64_t end = min<int64_t>((step | (kPageSteps - 1)) + 1, steps);
    const std::byte* ahead = prefetcher.take((end - step) * kStepBytes, values);
    do {
      fetch<kStepBytes>(ahead);
      add_terms<T>(
          tile, [&](int v) { return values + v * kLanes * kLaneBytes<T>; },
          [&](int v) { return scales[v * kLanes / kGroupColumns]; },
          [&](int r) { return weights[r]; }, step);
      values += stride;
      scales += layout.value_groups;
    } while (++step != end);
  }
  tile.for_each([&](Floats sum, int r, int v) { store(sum, place(r, v)); });
}

// The first tile of queries finds the span in memory, and the others in the cache.
template <KvForm T, int Rows>
void attend_tile(const Span& span, const Query* queries, FloatRows parts, bool first_tile) {
  const HeadLayout& layout = *span.layout;
  Range seen = {kSpanTokens, 0};
  for (int r = 0; r < Rows; ++r) {
    const int begin = max(queries[r].first_key - span.position, 0);
    const int end = min(queries[r].end_key - span.position, kSpanTokens);
    if (begin < end) seen = {min(seen.begin, begin), max(seen.end, end)};
  }
  alignas(kLineBytes) Scores scores[Rows];
  PagePrefetcher prefetcher;
  if (first_tile) prefetcher.start(span);
  for (int first = seen.begin / kColumns<Rows> * kColumns<Rows>; first < seen.end;
       first += kColumns<Rows>) {
    score_keys<T, Rows>(span, queries, first, seen, scores, prefetcher);
  }
  if constexpr (T != KvForm::Pairs) {
    if (queries[0].for_values && seen.begin < seen.end) {
      score_values<T, Rows>(span, queries, seen, scores);
    }
  }
  for (int r = 0; r < Rows; ++r)
    weigh_scores<T == KvForm::Pairs>(span, queries[r], seen, scores[r], parts[r]);
  // From memory, values are taken a page at a time, in the order in which they arrive.
  const int piece_tokens = first_tile ? kPageTokens : kSpanTokens;
  for (Range piece = {seen.begin, 0}; piece.begin < seen.end; piece.begin = piece.end) {
    piece.end = min((piece.begin | (piece_tokens - 1)) + 1, seen.end);
    const bool resumes = piece.begin > seen.begin;
    int column = 0;
    for (; column + kColumns<Rows> <= layout.value_stride; column += kColumns<Rows>) {
      sum_values<T, Rows, kVectors<Rows>>(span, scores, piece, column, resumes, parts, prefetcher);
    }
    for (; column < layout.value_stride; column += kLanes) {
      sum_values<T, Rows, 1>(span, scores, piece, column, resumes, parts, prefetcher);
    }
  }
}

}  // namespace

void attend_span(const Span& span, const Query* queries, int count, FloatRows parts) {
  with_form(span.layout->form, [&]<KvForm T> {
    for_each_tile<kFloatTileRows>(count, [&](int first, auto rows) {
      attend_tile<T, rows.kValue>(span, queries + first, parts.from(first, 0), first == 0);
    });
  });
}

void score_blocks(FloatRows queries, int heads, FloatRows keys, int count, float* scores) {
  constexpr int kAtOnce = 4;
  const auto size = static_cast<int>(keys.stride);
  for (int first = 0; first < count; first += kAtOnce) {
    float totals[kAtOnce] = {};
    for (int head = 0; head < heads; ++head) {
      Floats sums[kAtOnce] = {};
      for (int i = 0; i < size; i += kLanes) {
        const Floats query = load_up_to(queries[head] + i, size - i);
        LANNER_UNROLL for (int k = 0; k < kAtOnce; ++k) {
          sums[k] =
              mul_add(load_up_to(keys[min(first + k, count - 1)] + i, size - i), query, sums[k]);
        }
      }
      LANNER_UNROLL for (int k = 0; k < kAtOnce; ++k) totals[k] += max(sum_lanes(sums[k]), 0.F);
    }
    for (int k = 0; k < min(kAtOnce, count - first); ++k) scores[first + k] = totals[k];
  }
}

}  // namespace lanner::cpu::LANNER_ISA
