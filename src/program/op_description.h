#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "program/fusion.h"
#include "program/ops.h"

// What each op says about itself. Passes and backends ask here, and do not keep lists of ops.

namespace lanner {

// What a row of an op's result depends on.
enum class Reach : uint8_t {
  Row,       // that row of its operands, and the row's token and position
  Step,      // other rows of the step too
  Sequence,  // earlier steps too, through a cache or a state that the op reads or writes
};

enum class WeightRole : uint8_t {
  Matrix,   // multiplies rows
  Bias,     // is added to a Matrix's products
  Table,    // has rows that are looked up
  LowRank,  // is an adapter's
  Floats,   // is small, and read whole: a gain, frequencies, taps
};

struct WeightUse {
  WeightId id;
  WeightRole role;
  int experts = 1;   // stacked in it
  double share = 1;  // of those, that one row uses
};

// An op's reading of a cache: for each row, `heads` queries meet each key in the window.
struct CacheRead {
  CacheId cache;
  int heads, window;
};

struct OpDescription {
  std::string_view name;
  Reach reach;
  // It stores into a cache or a state, or calls a partner, so it runs even if nothing reads it.
  bool has_effect = false;
  std::vector<Value> reads;
  std::optional<Value> written;
  std::vector<WeightUse> weights;
  std::optional<CacheRead> cache_read;
  std::optional<StateId> state;
  std::vector<bool Fusions::*> fusions;  // those that made it, which its backend must take
};

OpDescription describe_op(const Op& op);

inline std::string_view op_name(const Op& op) { return describe_op(op).name; }
inline std::vector<Value> values_read(const Op& op) { return describe_op(op).reads; }
inline std::optional<Value> value_written(const Op& op) { return describe_op(op).written; }

// The fields of an op that refer to other things, for passes that rewrite them.
struct OpFields {
  std::vector<Value*> reads;
  Value* written = nullptr;
  std::vector<WeightId*> weights;
  CacheId* cache = nullptr;
  StateId* state = nullptr;
};
OpFields fields_of(Op& op);

// The ops [first, end) of a program.
struct OpRange {
  int first, end;
};
// One for each pass.
std::vector<OpRange> pass_ranges(const Program& program);
std::span<const Op> ops_of_pass(const Program& program, int pass);

// A backend's code for an op that its DeviceInfo rules out, as missing or as a fusion not taken.
[[noreturn]] void lacks_op(const Op& op);

}  // namespace lanner
