// What the host and the shaders agree on, in the language that C++ and GLSL share. Each shader
// takes one of these structs as its push constants, so none may pass 128 bytes. An Address of 0
// stands for an absent operand, and strides count floats.

#ifndef LANNER_VULKAN_INTERFACE_H
#define LANNER_VULKAN_INTERFACE_H

#ifdef __cplusplus
#include <cstdint>
namespace lanner::vulkan {
using uint = uint32_t;
using Address = uint64_t;
#else
#define Address uint64_t
#endif

// The step.

const int kPageTokens = 64;

struct RowInfo {
  Address pages;    // the sequence's table: [page][cache group] of each page's Address
  Address spliced;  // 0 for text
  int token, position, type, slot;
  int row;                           // among all the step's rows
  int sequence_start, sequence_end;  // the positions that its sequence has in this step
  int rope_time, rope_row, rope_column, span_end;  // as in RowDetails
  int adapter;
};

// As in backends/common/slot_words.h.
const int kSlotLastSampled = 0, kSlotAccepted = 1, kSlotWordCount = 34;

struct MovingRowInfo {
  Address places;
  int is_unsettled, padding;
};

struct QueryTile {
  uint first_row, rows;
  uint place;  // of a run's first row, among the rows that are in no tile
};

// Ops on rows.

const uint kSilu = 0, kGeluTanh = 1, kGeluErf = 2, kSoftcap = 3, kClampedSwiglu = 4;
const uint kSigmoid = 5, kIdentity = 6, kClamp = 7;

const float kNoNorm = -1;  // as an epsilon

const uint kReluSquared = 8, kSigmoidOfRoot = 9;

struct ActivationArguments {
  uint kind;
  float limit, alpha;
};

const uint kByToken = 0, kByPosition = 1, kByType = 2;

struct EmbedArguments {
  Address table, grid, rows, slot_words, result;
  uint width, by;
  float scale;
};

// result = ((norm(source) * gain + bias) * activation(gate) + residual) * scale, for each `width`
// columns.
struct NormArguments {
  Address source, gain, bias, gate, residual, result;
  uint source_stride, gate_stride, residual_stride, result_stride, width, centered;
  uint gain_step;  // from one group's gain to the next
  float epsilon, scale;
  ActivationArguments activation;
};

// result = (activation(a, up = factor) + addend) * scale, with a's rows picked if `picks`.
struct PointwiseArguments {
  Address a, factor, addend, rows, result;
  uint a_stride, b_stride, width, picks;
  uint one_factor;  // for the whole row
  float scale;
  ActivationArguments activation;
};

struct SpliceArguments {
  Address source, rows, result;
  uint source_stride, width, first, adds;
};

struct SumArguments {
  Address source, result;
  uint source_stride, groups, group;
};

struct RepeatArguments {
  Address source, gates, residual, result;
  uint source_stride, gate_stride, residual_stride, width;
  float scale;
  ActivationArguments activation;
};

struct PoolArguments {
  Address source, rows, result;
  uint source_stride, width;
};

// With `columns`, a PickColumns; else with a result, a Recall; else a Keep.
struct MoveArguments {
  Address source, result, rows;
  Address places;  // every other Address, by the step's rows
  Address columns;
  uint source_stride, width;
  float absent;
};

// Adapters.

const uint kRanksInGroup = 4;

struct LowRankPart {
  Address places;
  uint adapters, first_rank, first_column, outputs;
};

struct LowRankArguments {
  Address values;  // a Linear's input on the way down, and its result on the way up
  Address gain, rows, ranks;
  uint stride, rank_stride, inputs;
  float epsilon;
  LowRankPart parts[3];
};

// Experts. product_interface.h has their products.

const uint kHeadLinearRows = 4;  // of a workgroup

struct HeadLinearArguments {
  Address source, weights, grid, result;
  uint source_stride, rows, inputs, outputs;  // the last two of a head
};

const uint kMaxExperts = 2048;
const uint kAbsentExpert = kMaxExperts;  // one that another rank holds

struct RouteArguments {
  Address logits, expert_scales, biases, routes;
  uint logits_stride, count, renormalize, softmax;
  uint first_held, held;
};

// A choice is a row's expert of some rank: row * count + rank.
struct ExpertTile {
  uint expert, rows;
  Address choices;
};

struct SortArguments {
  Address routes, tiles, sorted;
  uint choices, count, experts, tile_rows, tile_count;
};

struct MixArguments {
  Address answers, routes, shared_answer, shared_logit, residual, result;
  uint logit_stride, residual_stride, width;
};

// Attention.

const uint kKvF32 = 0, kKvF16 = 1, kKvBf16 = 2, kKvQ8 = 3, kKvFp8 = 4;

struct CacheArguments {
  uint offset;  // bytes into each page
  uint group, groups;
};

struct HeadArguments {
  Address source, gain;
  uint stride;
  float epsilon;
};

struct PrepareArguments {
  HeadArguments queries, keys, values;
  Address frequencies, rows, result;
  uint query_heads, kv_heads, pairs;
  float factor;
  CacheArguments cache;
};

const uint kCausalButForSpans = 2;  // as `causal`
const uint kEvenSplits = 0;         // as split_keys: every row has all the splits

// With a `mask_width` of 0, `mask` may be a latent's queries or a list of blocks instead.
struct AttendArguments {
  Address queries, mask, slopes, sinks, result, rows;
  Address work;       // the rows or QueryTiles to do
  Address workspace;  // the staged result, if any, and then the sums of splits of the keys
  uint query_stride, mask_stride, mask_width;
  uint heads, kv_heads, window, causal;
  uint split_keys, splits;
  uint staged_rows, for_direct;  // see staging.glsl; no rows if the result is not staged
  float scale, softcap;
  CacheArguments cache;
};

const uint kStoreBlocks = 0, kScoreBlocks = 1, kSelectBlocks = 2;

struct BlockArguments {
  Address queries, keys, frequencies, rows, scores, result;
  uint query_stride, key_stride, score_stride, first_row;
  uint heads, size, pairs, block_tokens, count;
  float factor;
  CacheArguments cache;
};

// Recurrent layers. `offset` is the bytes from a slot's start to the op's state.

struct RecurrentRow {
  Address from, save;    // the slot that its sequence goes on from, and its own
  uint first_row, rows;  // of its sequence
};

struct ConvArguments {
  Address source, taps, bias, result, rows;
  uint source_stride, width, offset, silu;
};

// The columns of a state that a workgroup takes, and the threads that share each.
const uint kDeltaColumns = 16, kDeltaSharers = 4;

// A selective scan has its steps for `decay`, and its skips for `strength`.
struct DeltaArguments {
  Address queries, keys, values, decay, strength, rates, decay_biases, result, rows, first_rows;
  uint query_stride, key_stride, value_stride, decay_stride, strength_stride;
  uint key_heads, value_size, offset;
};

// Sampling.

const uint kRunTokens = 256, kTopLogprobs = 20;
const uint kInPrompt = 0x80000000U;  // a flag beside a token's uses in the output

struct OutputInfo {
  uint64_t noise_key, mixed_seed;
  Address biases;  // pairs of a token and a float
  uint bias_count;
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  int top_k, top_logprobs, slot, score;
  uint penalized, provisional;
  uint uncounted;            // these tokens follow its biases, as pairs too
  int position;              // of the noise
  uint guesses, guess_word;  // see guesses_after and guess_word in backends/common/step_tables.h
};

struct RunSummary {
  float raw_largest, largest, best_score;
  uint best;
};

struct SampledOutput {
  uint token;
  float logprob;
  uint top_tokens[kTopLogprobs];
  float top_logprobs[kTopLogprobs];
};

struct SampleArguments {
  Address logits, adjusted, outputs, runs, counts, slot_words, results;
  Address masks;  // one for every output, if any has one
  uint vocabulary;
};

// With results, it accepts guesses. Without, it starts a round.
struct GuessArguments {
  Address all, picked, outputs, places, moving, slot_words, results;
  uint rows, picked_rows;
  int round, stride;
};

struct ProbeArguments {
  Address memory;
  uint quads, rounds;  // to read; of products
};

#ifdef __cplusplus
}  // namespace lanner::vulkan
#endif

#endif
