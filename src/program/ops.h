#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

// The ops of a program. Each reads values that earlier ops wrote, and writes whole new buffers.
// The comments define their meaning; the reference backend is the same definition in code.

namespace lanner {

using BufferId = int32_t;  // index into Program::buffers
using WeightId = int32_t;  // index into Program::weights
using CacheId = int32_t;   // index into Program::caches
using StateId = int32_t;   // index into Program::states

// Columns [offset, offset + width) of a buffer: float32 [rows, width], a row being one token.
struct Value {
  BufferId buffer = -1;
  int offset = 0;
  int width = 0;

  Value columns(int first, int count) const { return {buffer, offset + first, count}; }
  bool operator==(const Value&) const = default;
};

// out = table[index] * scale. The index is the row's token, position or type, also after PickRows.
struct Embed {
  enum class By : uint8_t { Token, Position, Type };
  WeightId table;
  By by = By::Token;
  float scale = 1;
  Value out;
};

// Brings in an image. A row that has floats of its own (see RowDetails) takes as many as `in` is
// wide, from number `first` on, in place of `in` or added to it. Other rows pass unchanged.
struct Splice {
  Value in;
  int first = 0;
  bool adds = false;
  Value out;
};

// RMS: x / sqrt(mean(x^2) + epsilon) * gain. Layer: the same of x - mean(x), plus bias.
struct NormSpec {
  enum class Kind : uint8_t { Rms, Layer };
  Kind kind = Kind::Rms;
  float epsilon = 0;
  std::optional<WeightId> gain, bias;

  bool operator==(const NormSpec&) const = default;
};

// Normalizes each `group` columns on their own (a head, or the whole row). All have the same gain,
// unless that is as wide as the row.
struct Norm {
  Value in;
  NormSpec spec;
  int group;
  bool own_gains = false;  // each of several groups has its part of the gain
  Value out;
};

// f(x), or f(x) * up when gated.
struct Activation {
  enum class Kind : uint8_t {
    Silu,
    GeluTanh,
    GeluErf,
    Softcap,        // limit * tanh(x / limit)
    ClampedSwiglu,  // gated only: g = min(x, limit); g * sigmoid(alpha * g) * (clamp(up) + 1)
    Sigmoid,
    Clamp,          // x, but at least alpha and at most limit
    ReluSquared,    // max(x, 0)^2
    SigmoidOfRoot,  // sigmoid(sign(x) * sqrt(|x|))
  };
  Kind kind = Kind::Silu;
  float limit = 0;
  float alpha = 0;

  bool operator==(const Activation&) const = default;
};

struct Activate {
  Value in;
  std::optional<Value> up;
  Activation activation;
  Value out;
};

// out = (a + b) * scale, (a * b) * scale, or with no b, a * scale. When multiplying, b may be one
// column wide, and then serves every column of a.
struct Combine {
  enum class Kind : uint8_t { Add, Multiply };
  Kind kind = Kind::Add;
  Value a;
  std::optional<Value> b;
  float scale = 1;
  Value out;
};

// Of a row that is [groups, group]: the sum of the groups, or each group's own sum.
struct SumGroups {
  enum class Direction : uint8_t { Across, Within };
  Value in;
  int group;
  Direction direction;
  Value out;  // [group] or [groups]
};

// Copies of `in` side by side: out[c] = in * scale * activation(gates[c]) + residual[c].
struct Repeat {
  Value in;
  int copies;
  std::optional<Value> gates;  // [copies]
  Activation activation;
  float scale = 1;
  std::optional<Value> residual;
  Value out;
};

// What an adapter adds to a projection, for the rows that have it: (in x down^T) x up.
struct LowRank {
  int adapter;
  WeightId down, up;  // floats, [rank, inputs] and [rank, outputs]
};

// in x weight^T + bias, with the weight [outputs, inputs].
struct Projection {
  WeightId weight;
  std::optional<WeightId> bias;
  std::vector<LowRank> low_ranks;  // only in a Linear; in the order of their adapters

  const LowRank* low_rank_of(int adapter) const {
    for (const LowRank& low_rank : low_ranks) {
      if (low_rank.adapter == adapter) return &low_rank;
    }
    return nullptr;
  }
};

inline constexpr int kMaxLinearParts = 3;

// The builder makes one part and nothing else; the fusion pass fills in the rest.
//   y = the parts of norm(in), side by side. They may differ in format.
//   With `gated`, y = activation(part 0, up = part 1); those two have one shape and format.
//   Else with `activation`, y = activation(part 0), or activation(part 0, up = `up`).
//   out = y + residual. A Linear with a residual has one part and no activation.
struct Linear {
  Value in;
  std::optional<NormSpec> norm;  // RMS, over the whole row
  std::vector<Projection> parts;
  std::optional<Activation> activation;
  bool gated = false;
  std::optional<Value> up;
  std::optional<Value> residual;
  Value out;

  bool has_adapters() const {
    bool found = false;
    for (const Projection& part : parts) found |= !part.low_ranks.empty();
    return found;
  }
};

// Each head of `in`, at most kMaxHeadSize wide, times a matrix of its own.
struct HeadLinear {
  Value in;
  int heads;
  WeightId weights;  // [heads * outputs, inputs]
  Value out;         // [heads, outputs]
};

// With n frequencies, columns i and i + n of each head turn by the angle position * frequencies[i]
// (a float32 product), and are multiplied by `factor`. Columns from 2n on pass unchanged.
struct RopeSpec {
  WeightId frequencies;  // f32 [1, n], or [2, n] with axes
  float factor = 1;
  // The second row says which of RowDetails::rope is each pair's position. Otherwise it is the
  // first.
  bool has_axes = false;

  bool operator==(const RopeSpec&) const = default;
};

struct Rope {
  Value in;
  int head_size;
  RopeSpec spec;
  Value out;
};

// Stores each row's keys [heads, key_size] and values [heads, value_size] at the row's position.
struct KvWrite {
  CacheId cache;
  Value keys, values;
};

inline constexpr int kMaxHeadSize = 512;

// A sequence's positions fall into blocks of `block_tokens`, a power of two from 2 to this.
inline constexpr int kMaxBlockTokens = 16;

// A block's key is the `keys` of its last row, turned by its first position. Its score for a row is
// the sum over the heads of max(query . key, 0). `out` lists, in rising order, the best of the
// blocks that end at or before the row, the earlier on a tie; or 0, 1, 2... if it has room for all.
struct ChooseBlocks {
  Value queries;  // [heads, size]
  Value keys;     // [size]
  RopeSpec rope;
  int block_tokens;
  CacheId cache;  // which this op alone writes and reads
  Value out;
};

// A query sees only the blocks that its row of `list` has, and the unfinished one.
struct ChosenBlocks {
  Value list;  // as ChooseBlocks writes it
  int tokens;  // in a block

  int most_keys() const { return (list.width + 1) * tokens - 1; }
  int keys_among(int keys) const {
    return keys <= most_keys() ? keys : list.width * tokens + keys % tokens;
  }
};

// Reads keys and values only from the cache, which may be another layer's. Query head h uses KV
// head h / (heads / KV heads). A query at position p sees keys to p (or, if not causal, to the end
// of its sequence's rows in this step), and with a window, none that is `window` or more away.
//   s = scale * q.k;  s = softcap * tanh(s / softcap);  s += slope * (key - p);  s += mask
//   out = sum(exp(s) * v) / (sum(exp(s)) + exp(sink))
struct Attend {
  Value queries;  // [heads, key_size]
  CacheId cache;
  int heads;
  float scale;
  float softcap = 0;  // 0 for none
  int window = 0;     // 0 for none
  bool causal = true;
  bool sees_spans = false;  // a causal query also sees the keys before its RowDetails::span_end
  std::optional<WeightId> slopes, sinks;  // f32 [1, heads]
  // Column j goes to the key of the sequence's j-th row in this step; it may hold -infinity.
  std::optional<Value> mask;
  // Either of these needs causal attention with none of the above. The first makes the values a
  // latent that is part of the key too: s = scale * (q.k + value_query.v).
  std::optional<Value> value_queries;  // [heads, value_size]
  std::optional<ChosenBlocks> blocks;
  Value out;  // [heads, value_size]
};

// How a router's experts rank. Only those of the best `kept_groups` of `groups` equal runs of them
// can be chosen. A group ranks by the sum of its best `leaders`, which is 1 or 2.
struct Ranking {
  bool softmax = true;             // else the logits are the weights, and are not negative
  std::optional<WeightId> biases;  // f32 [1, experts], added only to rank; not with a softmax
  int groups = 1, kept_groups = 1, leaders = 1;
};

// Chooses the `count` experts that rank best, best first and the lower index on a tie. Their
// weights are a softmax over all or the logits themselves, divided by the sum of the chosen if
// `renormalize`, times expert_scales[expert]. The layout of `out` (2 * count wide) is the
// backend's: only Experts reads it.
struct Route {
  Value logits;
  int count;
  bool renormalize = true;
  std::optional<WeightId> expert_scales;  // f32 [1, experts]
  Ranking ranking;
  // Where experts are dealt out among ranks: the Experts that follows has only `held` of them, from
  // `first_held` on. The choice and its weights are still among all; the others then add nothing.
  int first_held = 0;
  int held = 0;  // 0 for all
  Value out;
};

// An MLP of the experts' shape and activation that every row also takes, times sigmoid(logit) if
// there is one. Gate and up have one format.
struct SharedExpert {
  Projection gate, up, down;
  std::optional<Value> logit;  // one column
};

class ExpertHost;

// Of experts whose matrices stay in host memory. A GPU streams them for a step of many rows, and
// otherwise hands `in`, which covers the op's input and its Route's logits, to the host.
struct Hosted {
  std::vector<Value> in;
  std::shared_ptr<ExpertHost> host;
};

// out = residual + the sum over a row's experts, best first, of
// weight * down(activation(gate(x), up(x))), with x = norm(in). Matrices are stacks of
// [experts * outputs, inputs], and biases [experts, outputs]. Gate and up have one format.
struct Experts {
  Value in;
  std::optional<NormSpec> norm;  // set by fusion; RMS, over the whole row
  Value routes;
  int experts;
  Projection gate;
  std::optional<Projection> up;  // absent in ungated experts
  Projection down;
  Activation activation;
  std::optional<Value> residual;       // set by fusion
  std::optional<SharedExpert> shared;  // set by fusion
  std::optional<Hosted> hosted;        // set by offload; the op is then never fused
  Value out;
};

// Keeps the rows that want output, with their sequences and positions. If `out` is wider than `in`,
// each is several rows side by side, itself first; `in` is then a whole buffer, of 4n columns.
struct PickRows {
  Value in;
  Value out;

  int count() const { return out.width / in.width; }
};

// For each picked row, the mean of all the rows that its sequence has in this step.
struct Pool {
  Value in;
  Value out;
};

// Each column on its own, along a sequence: with n taps and zeros before position 0,
//   out[p] = silu(bias + sum over t of taps[t] * in[p - (n - 1) + t])
// The state holds the last n - 1 rows of `in`.
struct CausalConv {
  Value in;
  WeightId taps;                 // f32 [n, width]
  std::optional<WeightId> bias;  // f32 [1, width]
  bool silu = true;              // else the sum is left as it is
  StateId state;
  Value out;
};

inline constexpr int kMaxConvTaps = 12;
inline constexpr int kMaxDeltaHeadSize = 256;

// The gated delta rule. Each value head h has a float32 state S [key size, value size], zero at
// first, and uses key head h % key_heads. Row by row:
//   q = q / sqrt(q.q + 1e-6) / sqrt(key size);  k = k / sqrt(k.k + 1e-6)
//   S *= exp(rates[h] * softplus(decay[h] + decay_biases[h]))
//   S += k (sigmoid(strength[h]) * (v - S'k))';  out = S'q
struct DeltaRule {
  Value queries, keys;    // [key_heads, key size]
  Value values;           // [value_heads, value size]
  Value decay, strength;  // [value_heads]
  int key_heads, value_heads;
  WeightId rates, decay_biases;  // f32 [1, value_heads]; the rates are negative
  StateId state;
  Value out;  // [value_heads, value size]
};

// A selective state space. Each head h has a float32 state S [key size, value size], zero at first,
// and uses the key and query of group h / (heads / groups). Row by row:
//   d = softplus(steps[h] + step_biases[h]);  S = S * exp(rates[h] * d) + k (d * v)'
//   out = S'q + skips[h] * v
struct SelectiveScan {
  Value queries, keys;  // [groups, key size], which is at most kMaxDeltaHeadSize
  Value values;         // [heads, value size]
  Value steps;          // [heads]
  int groups;
  WeightId rates, step_biases, skips;  // f32 [1, heads]; the rates are negative
  StateId state;
  Value out;  // [heads, value size]

  int heads() const { return steps.width; }
  int key_size() const { return keys.width / groups; }
  int value_size() const { return values.width / heads(); }
};

inline constexpr int kKeptPositions = 32;

// Stores each row under its position, for Recall in later steps. A sequence's slot has its newest
// kKeptPositions, and each page its last one. All of a program's Keeps share those places.
struct Keep {
  Value in;
};

// The row of `in` before each row. For a sequence's first row in the step, or with no `in`, it is
// what was kept at the position that `from` names; zeros if that is nowhere, or before position 0.
struct Recall {
  enum class From : uint8_t { Before, Here, Nowhere };
  std::optional<Value> in;
  From from = From::Before;
  Value out;
};

inline constexpr float kAbsentColumn = -1e30F;  // as a logit, it is never sampled

// out[c] = in[columns[c]], or kAbsentColumn where that is negative.
struct PickColumns {
  Value in;
  WeightId columns;  // f32 [1, width], of whole numbers
  Value out;
};

class Partner;

// Work that is done elsewhere in the middle of a pass: a sum over ranks, or another device's part
// of the model. See partner.h. All its values have the same Rows.
struct Handoff {
  std::vector<Value> in;
  std::shared_ptr<Partner> partner;
  Value out;
};

// Made by fusion: out = (rms_norm(in) * gain + residual) * scale.
struct NormResidual {
  Value in;
  NormSpec spec;
  Value residual;
  float scale = 1;
  Value out;
};

// Made by fusion: out = activation(gate) * rms_norm(in), each `group` columns normalized on their
// own. A group is at most kMaxDeltaHeadSize, and the norm has no bias.
struct GatedNorm {
  Value in;
  NormSpec spec;
  int group;
  Value gate;
  Activation activation;
  Value out;
};

// Made by fusion: the per-head RMS norms, rope and KvWrite that come before an Attend, each
// optional. `out` is the queries, normalized and turned; only the Attend that follows reads it.
// With a `write`, the queries have all rows: an Attend on picked rows leaves its KvWrite unfused.
struct PrepareAttention {
  Value queries;
  int head_size;
  std::optional<NormSpec> query_norm, key_norm, value_norm;
  std::optional<RopeSpec> rope;  // for queries and keys
  std::optional<KvWrite> write;  // absent in a layer that reads a donor's cache
  Value out;
};

using Op = std::variant<Embed, Splice, Norm, Activate, Combine, SumGroups, Repeat, Linear,
                        HeadLinear, Rope, KvWrite, ChooseBlocks, Attend, Route, Experts, PickRows,
                        Pool, CausalConv, DeltaRule, SelectiveScan, Keep, Recall, PickColumns,
                        Handoff, NormResidual, GatedNorm, PrepareAttention>;

// A visitor that treats several ops alike lists them with this. None takes any op at all, so a new
// op fails to compile in each place that must decide about it.
template <class Kind, class... Kinds>
concept OneOf = (std::same_as<Kind, Kinds> || ...);

}  // namespace lanner
