#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "program/program.h"

namespace lanner {

// Far above any vocabulary, and low enough that sums of widths fit an int.
inline constexpr int64_t kMaxValueWidth = 1 << 26;

// The matrices of Experts, and how a row chooses among them.
struct ExpertsSpec {
  Projection gate;
  std::optional<Projection> up;
  Projection down;
  Activation activation;
  int count;  // for each row
  bool renormalize = true;
  std::optional<WeightId> expert_scales;
  Ranking ranking;
};

// Writes an unfused program, one op a call, so that a layer reads like its equation:
//
//   x = b.add(x, b.linear(b.activate(b.linear(n, gate), silu, b.linear(n, up)), down));
//
// A shape that does not fit throws an Error that names the weight. Operands have the same Rows, and
// the result has theirs.
class Builder {
 public:
  Builder() = default;
  // Adds to a finished program.
  explicit Builder(Program program) : program_(std::move(program)), layer_(program_.layers + 1) {}

  // To tie weights, or to share a rope table among layers, add it once and use the id again.
  WeightId weight(Weight weight);
  const Weight& operator[](WeightId id) const { return program_.weights[id]; }
  Rows rows(Value value) const { return program_.buffers[value.buffer].rows; }

  // Marks where each layer starts, and where the head does. A program can be cut only there.
  void begin_layer() { layer_ = ++program_.layers; }
  void end_layers() { layer_ = program_.layers + 1; }

  Value input(std::string name, int width);
  void output(std::string name, Value value);

  Value embed(WeightId table, float scale = 1, Rows rows = Rows::All);
  Value embed_positions(WeightId table);
  Value embed_types(WeightId table);
  Value splice(Value x, int first = 0, bool adds = false);

  // `group` is the width of a head, or 0 for the whole row.
  Value norm(Value x, const NormSpec& spec, int group = 0);
  Value linear(Value x, const Projection& projection);
  Value activate(Value x, const Activation& activation, std::optional<Value> up = std::nullopt);
  Value add(Value a, Value b, float scale = 1);
  Value multiply(Value a, Value b, float scale = 1);
  Value scale(Value x, float factor);  // no op for a factor of 1

  Value sum_groups(Value x, int group, SumGroups::Direction direction);
  Value repeat(const Repeat& op);
  Value head_linear(Value x, int heads, WeightId weights);
  Value rope(Value x, int head_size, const RopeSpec& spec);
  // Stores keys and values in a new cache, which keeps `window` tokens, or all for 0.
  CacheId write_cache(Value keys, Value values, int heads, int window = 0);
  // b.attend({.queries = q, .cache = cache, .scale = 0.125F}). The builder fills in `heads` and
  // `out`, and a `window` of 0 becomes the cache's.
  Value attend(Attend op);
  // Adds the cache of the blocks' keys. A row chooses `count` blocks.
  Value choose_blocks(ChooseBlocks op, int count);

  // Route and Experts, with as many experts as there are router logits.
  Value experts(Value x, Value router_logits, const ExpertsSpec& spec);

  Value pick_rows(Value x);             // no op if they are picked already
  Value join_rows(Value x, int count);  // each picked row and those after it, side by side
  Value pool(Value x);

  // Each adds a state, and fills in `state` and `out`.
  Value causal_conv(CausalConv op);
  Value causal_conv(Value x, WeightId taps) { return causal_conv({.in = x, .taps = taps}); }
  Value selective_scan(SelectiveScan op);
  Value delta_rule(DeltaRule op);

  // Every Keep of a program has one width.
  void keep(Value x);
  // `width` is that of `x`, or of what is kept.
  Value recall(std::optional<Value> x, Recall::From from, int width);
  // A negative entry of `columns` gives kAbsentColumn.
  Value pick_columns(Value x, std::string name, std::span<const int> columns);

  Value hand_off(std::vector<Value> in, std::shared_ptr<Partner> partner, int width);

  // `logits` are those of picked rows.
  Program finish(std::optional<Value> logits = std::nullopt) &&;

 protected:
  Program program_;

 private:
  template <class Kind>
  Value append(Kind op, int width, Rows rows) {
    const Value out = op.out = new_value(width, rows);
    add_op(std::move(op));
    return out;
  }
  Value new_value(int width, Rows rows);
  void add_op(Op op);
  Value combine(Combine::Kind kind, Value a, Value b, float scale);

  CacheId add_cache(Cache cache, int window);
  void expect_rope(const RopeSpec& spec, int head_size) const;
  void expect_ranking(const ExpertsSpec& spec, Value router_logits) const;
  // `x` in the order of a matrix's columns.
  Value in_order_of(WeightId matrix, Value x);
  ColumnOrder order_of(WeightId id) const;
  void expect_no_order(WeightId id) const;

  StateId add_state(Value source, int64_t floats);

  int count_heads(Value value, int head_size) const;
  void expect_shape(std::optional<WeightId> id, int64_t rows, int64_t cols) const;
  void expect_floats(std::optional<WeightId> id, int64_t count) const;
  void expect_inside(Value value) const;
  void expect_same_rows(Value value, Value model) const;
  void expect_alike(Value value, Value model) const;
  std::string origin(Value value) const;

  // A value that has been put in an order, so that matrices which agree can share it.
  struct Reordered {
    Value in;
    ColumnOrder order;
    Value out;
  };

  int layer_ = 0;  // of the next buffer
  std::map<WeightId, ColumnOrder> orders_;
  std::vector<Reordered> reordered_;
};

}  // namespace lanner
