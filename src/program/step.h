#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "base/token.h"

namespace lanner {

// In place of a token: whatever the sequence's slot sampled last, which the host may not know yet.
inline constexpr Token kLastSampled = -1;
inline constexpr Token kNoToken = -2;
inline constexpr Token kNoMemoryToSample = -3;
// In place of a token: one of the guesses that the sequence's slot made last; see Step::rounds.
inline constexpr Token kFirstGuess = -4;
inline constexpr int kMaxGuesses = 31;
constexpr Token guessed_token(int index) { return kFirstGuess - index; }
inline constexpr int32_t kNoPage = -1;
inline constexpr int32_t kNoState = -1;
inline constexpr int kNoAdapter = -1;
inline constexpr int kMaxTopLogprobs = 20;
inline constexpr int kMaxLogitBiases = 1024;
inline constexpr int kMaxUncounted = 64;

// Applied in this order: logit bias; penalties; mask; temperature; top-k; top-p; min-p. The token
// is the survivor with the largest logit / temperature + noise (see noise.h), the lowest id on a
// tie. A filter keeps every token that ties with its last one.
struct Sampling {
  float temperature = 0;  // 0 is greedy
  int top_k = 0;          // 0 keeps all
  float top_p = 1;        // keeps a token while the mass above it, among the top-k, is under this
  float min_p = 0;
  // Divides a positive logit and multiplies a negative one, for tokens of the prompt or output.
  float repetition_penalty = 1;
  // Subtracted for tokens of the output: once, and once for each use.
  float presence_penalty = 0, frequency_penalty = 0;
  uint64_t seed = 0;  // already mixed with the choice's index

  bool has_penalties() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }
};

// A sequence's part in a step: consecutive rows at consecutive positions.
struct StepSequence {
  int slot;  // under Limits::sequences; holds its last sampled token and its penalty counts
  int first_row, rows;
  int position;  // of the first row
  // Position p lies in page Step::pages[group][first_page + p / page_tokens]. The table covers
  // every position that a row may have; pages wholly behind the first row's window may be kNoPage.
  int first_page;
  int32_t state = kNoState;  // the state slot that it goes on from; none at position 0
  int rope_shift = 0;        // rope turns a row by its position plus this; see RowDetails
  int adapter = kNoAdapter;  // of all its rows; see LowRank
  // So many of its last rows are a draft. They sample, as does the row before them. A guess is
  // accepted if each row up to it sampled the next row's token, and kLastSampled is then the sample
  // of the last row that counts.
  int guesses = 0;
  // Only in a step with rounds. Unless 0, its rows move on by the guesses that its slot accepted
  // last, which are no more than this.
  int unsettled = 0;
};

inline constexpr int32_t kNoFloats = -1;

// What sets a row of an image apart from a row of text.
struct RowDetails {
  std::array<int32_t, 3> rope;  // its time, row and column; for text, all are the same
  // Unless 0, the end of the positions that it sees as one span. They are in the cache or this
  // step.
  int32_t span_end = 0;
  int64_t floats = kNoFloats;  // where its own start in Step::spliced
};

// A row whose logits are wanted.
struct StepOutput {
  int row;
  int sequence;            // index into Step::sequences
  Token score = kNoToken;  // report this token's logprob, and sample nothing
  Sampling sampling;
  int top_logprobs = -1;  // -1 for no logprobs at all, else up to kMaxTopLogprobs
  // Distinct tokens, at most kMaxLogitBiases. A bias may be -infinity.
  std::vector<std::pair<Token, float>> logit_bias;
  // Given when a sequence with penalties first samples in its slot: every token so far, the first
  // `prompt_tokens` being the prompt. It replaces the slot's counts, which then follow each sample.
  std::vector<Token> history;
  int prompt_tokens = 0;
  // Up to kMaxUncounted tokens of the output that the slot's counts lack, and that count for this
  // row. They and the sample are then added to the counts, unless the row is `provisional`. All
  // but the first of a sequence's rows that sample are provisional, and none of them has a history.
  // They may have a guessed_token() here, if a row of the step has one too.
  std::vector<Token> uncounted;
  bool provisional = false;
};

// One forward pass over a ragged batch, which may mix prefill chunks and decodes.
struct Step {
  std::vector<Token> tokens;                // one for each row
  std::vector<StepSequence> sequences;      // in row order
  std::vector<std::vector<int32_t>> pages;  // for each cache group
  std::vector<StepOutput> outputs;          // in row order; these are the picked rows
  std::vector<std::vector<float>> inputs;   // for each of Program::inputs, [rows, width]
  bool return_logits = false;
  std::vector<int32_t> types;  // each row's token type, or empty if all are 0
  // If the program has states: for each row, the slot that gets the state after that row, or
  // kNoState. No slot is named twice. A slot that a sequence goes on from may be written only by
  // that sequence's last row, and only if no other sequence of the step reads it.
  std::vector<int32_t> saves;
  std::vector<RowDetails> details;  // for each row, or empty if all are text
  std::vector<float> spliced;       // what Splice ops read

  RowDetails details_of(const StepSequence& sequence, int row) const {
    if (!details.empty()) return details[row];
    const int turn = sequence.position + row - sequence.first_row + sequence.rope_shift;
    return {{turn, turn, turn}};
  }
  bool has_adapters() const {
    bool found = false;
    for (const StepSequence& sequence : sequences) found |= sequence.adapter != kNoAdapter;
    return found;
  }
  int pass = 0;  // of the program; a draft pass has no states, so `saves` is then empty
  // Unless 0, the step makes guesses. It has no masks, histories, details or inputs, and runs so
  // many times. Each later round takes kLastSampled, one position on. The samples of a sequence, in
  // the order of rounds or else of outputs, become its slot's guesses.
  int rounds = 0;
  bool rounds_stay = false;  // only the noise moves on, and the rows keep their positions

  // How far the sequence's rows may be from their given positions, in the last round.
  int furthest_move(const StepSequence& sequence) const {
    return sequence.unsettled + (rounds_stay || rounds == 0 ? 0 : rounds - 1);
  }
};

// Bit t % 32 of word t / 32 allows token t. An empty mask allows all.
using TokenMask = std::span<const uint32_t>;

struct TokenLogprob {
  Token token;
  float logprob;
};

// Logprobs are those of the model's own logits, before any bias, penalty, mask or temperature.
// The token is kNoToken, with no logprobs, if any of those logits is NaN or +infinity; the slot's
// kLastSampled is then some valid token. A sampler on the host may also give kNoMemoryToSample.
struct OutputResult {
  Token token;
  float logprob = 0;
  std::vector<TokenLogprob> top;  // best first, the lowest id on a tie
};

// The outputs and logits of a round follow those of the round before.
struct StepResult {
  std::vector<OutputResult> outputs;
  std::vector<std::vector<float>> values;  // for each of Program::outputs, [its rows, width]
  std::vector<float> logits;               // [outputs, vocabulary], if the step asked
};

}  // namespace lanner
