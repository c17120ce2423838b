#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "program/ops.h"

// The forms in which kernels hand values to each other.

namespace lanner::cuda {

// A row of the step, or a picked row.
struct RowInfo {
  int token, position, type, slot;
  int first_page;                    // of its sequence, in each group's page table
  int first_position, end_position;  // of its sequence's rows in this step
  int row;                           // among all rows
  int state, save;  // the slots that its sequence starts from, and that get the state after it
  int rope_time, rope_row, rope_column, span_end;  // as in RowDetails
  const float* spliced;                            // null for text
};

struct Floats {
  float* data = nullptr;
  int stride = 0;
  bool is_bf16 = false;  // they then fill the first half of each row
  // Where they start in their buffer, if its writer and all of its readers can take it in bf16.
  int16_t narrow_column = -1;
};

// Whether each row can be read in fours.
inline bool is_aligned(const Floats& floats) {
  return reinterpret_cast<uintptr_t>(floats.data) % 16 == 0;
}

struct RmsNorm {
  bool on = false;
  float epsilon = 0;
  const float* gain = nullptr;
};

// The input of a matrix product, in bf16, padded with zeros to whole chunks: [chunk][row][64], the
// 16-byte pieces of a row swizzled as tensor cores read them. Any run of rows is thus one copy.
//
// Whichever kernel computes a value writes its operand too, normalized if need be. A kernel that
// sees only part of a row cannot know the norm's factor. It applies the gain and leaves a sum of
// squares for every 16 columns, and the product multiplies its results by the factor.
//
// If it has `scales`, then in a step that multiplies_e4m3 it is in E4M3 instead: [block][row][128],
// swizzled alike, with a scale for each block of a row. In each 64 columns, the bytes of columns
// 8m + 2t and the next are bytes 16t + 2m and the next, as in the weights.
struct Operand {
  uint16_t* data = nullptr;
  int pitch = 0;  // rows, a multiple of 8
  int width = 0;
  RmsNorm norm;
  float* squares = nullptr;  // [row][padded width / 16], if the factor is left to the product
  float* scales = nullptr;   // [block][row]
};

inline constexpr int kE4m3Columns = 128;

// Where a kernel puts its results: either form, or both.
struct Target {
  Floats floats;
  Operand operand;
};

// SiLU, tanh GELU and the clamped gate are all x * sigmoid(x * (linear + cubic * x^2)).
struct Curve {
  enum class Kind : uint8_t {
    None,
    Sigmoid,
    Erf,
    Softcap,
    Logistic,
    ReluSquared,
    LogisticOfRoot,
    Clamp
  };
  Kind kind = Kind::None;
  float linear = 0, cubic = 0;  // a clamp is from `linear` to `limit`
  float limit = std::numeric_limits<float>::infinity();
  float up_shift = 0;

  constexpr bool is_silu() const {
    return kind == Kind::Sigmoid && linear == 1 && cubic == 0 && up_shift == 0 &&
           limit == std::numeric_limits<float>::infinity();
  }
};

inline Curve curve_of(const std::optional<Activation>& activation) {
  if (!activation) return {};
  switch (activation->kind) {
    case Activation::Kind::Silu: return {.kind = Curve::Kind::Sigmoid, .linear = 1};
    case Activation::Kind::GeluTanh:
      return {.kind = Curve::Kind::Sigmoid, .linear = 1.5957691216F, .cubic = 0.0713548163F};
    case Activation::Kind::Sigmoid: return {.kind = Curve::Kind::Logistic};
    case Activation::Kind::ReluSquared: return {.kind = Curve::Kind::ReluSquared};
    case Activation::Kind::SigmoidOfRoot: return {.kind = Curve::Kind::LogisticOfRoot};
    case Activation::Kind::GeluErf: return {.kind = Curve::Kind::Erf};
    case Activation::Kind::Softcap:
      return {.kind = Curve::Kind::Softcap, .limit = activation->limit};
    case Activation::Kind::Clamp:
      return {.kind = Curve::Kind::Clamp, .linear = activation->alpha, .limit = activation->limit};
    case Activation::Kind::ClampedSwiglu: break;
  }
  return {.kind = Curve::Kind::Sigmoid,
          .linear = activation->alpha,
          .limit = activation->limit,
          .up_shift = 1};
}

inline constexpr int kMaxExperts = 512, kMaxChosenExperts = 32;

// A Route op. Choosing is cheaper than a launch, so each kernel that needs the choice makes it.
struct Routing {
  Floats logits;
  int experts = 0, chosen = 0;
  bool renormalize = false, softmax = true;
  const float* scales = nullptr;
  int first_held = 0, held = 0;
  // If there is a shared expert, every row takes it after those that it chose, and its place is
  // after those that are held.
  bool shared = false;
  Floats shared_logit;
  // Experts rank by the sum of these; see Ranking.
  Floats ranks;
  const float* biases = nullptr;

  constexpr int per_row() const { return chosen + shared; }
  constexpr int places() const { return held + shared; }

  // An expert's place among those that this rank holds, or -1.
  constexpr int place_of(int expert) const {
    return expert >= first_held && expert < first_held + held ? expert - first_held : -1;
  }
};

}  // namespace lanner::cuda
