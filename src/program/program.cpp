#include "program/program.h"

namespace lanner {
namespace {

// Sorts an op's fields into values and weights.
struct FieldCollector {
  OpFields fields;

  void add(Value& value) { fields.reads.push_back(&value); }
  void add(WeightId& weight) { fields.weights.push_back(&weight); }
  void add(NormSpec& spec) { add_all(spec.gain, spec.bias); }
  void add(RopeSpec& spec) { add(spec.frequencies); }
  void add(Projection& projection) { add_all(projection.weight, projection.bias); }
  template <class Field>
  void add(std::vector<Field>& list) {
    for (Field& field : list) add(field);
  }
  template <class Field>
  void add(std::optional<Field>& field) {
    if (field) add(*field);
  }
  template <class... Fields>
  void add_all(Fields&... all) {
    (add(all), ...);
  }

  void add(Embed& op) { add(op.table); }
  void add(Norm& op) { add_all(op.in, op.spec); }
  void add(Activate& op) { add_all(op.in, op.up); }
  void add(Combine& op) { add_all(op.a, op.b); }
  void add(Linear& op) { add_all(op.in, op.norm, op.parts, op.up, op.residual); }
  void add(Rope& op) { add_all(op.in, op.spec); }
  void add(KvWrite& op) { add_all(op.keys, op.values); }
  void add(Attend& op) { add_all(op.queries, op.slopes, op.sinks, op.mask); }
  void add(Route& op) { add_all(op.logits, op.expert_scales); }
  void add(Experts& op) {
    add_all(op.in, op.norm, op.routes, op.gate, op.up, op.down, op.residual);
  }
  void add(PickRows& op) { add(op.in); }
  void add(Pool& op) { add(op.in); }
  void add(CausalConv& op) { add_all(op.in, op.taps); }
  void add(DeltaRule& op) {
    add_all(op.queries, op.keys, op.values, op.decay, op.strength, op.rates, op.decay_biases);
  }
  void add(Handoff& op) { add(op.in); }
  void add(NormResidual& op) { add_all(op.in, op.spec, op.residual); }
  void add(PrepareAttention& op) {
    add_all(op.queries, op.query_norm, op.key_norm, op.value_norm, op.rope, op.write);
  }
};

template <class Field>
std::vector<Field> copy_fields(const std::vector<Field*>& fields) {
  std::vector<Field> copies;
  for (const Field* field : fields) copies.push_back(*field);
  return copies;
}

}  // namespace

Value add_buffer(Program& program, int width, Rows rows) {
  program.buffers.push_back({width, rows});
  return {.buffer = static_cast<BufferId>(program.buffers.size() - 1), .width = width};
}

OpFields fields_of(Op& op) {
  FieldCollector collector;
  std::visit(
      [&](auto& kind) {
        collector.add(kind);
        if constexpr (requires { kind.out; }) collector.fields.written = &kind.out;
      },
      op);
  return collector.fields;
}

std::string_view op_name(const Op& op) {
  constexpr std::string_view kNames[] = {
      "embed",       "norm",       "activate", "combine",       "linear",           "rope",
      "kv_write",    "attend",     "route",    "experts",       "pick_rows",        "pool",
      "causal_conv", "delta_rule", "handoff",  "norm_residual", "prepare_attention"};
  static_assert(std::size(kNames) == std::variant_size_v<Op>);
  return kNames[op.index()];
}

std::vector<Value> values_read(const Op& op) {
  Op copy = op;
  return copy_fields(fields_of(copy).reads);
}

std::optional<Value> value_written(const Op& op) {
  Op copy = op;
  const Value* written = fields_of(copy).written;
  return written ? std::optional(*written) : std::nullopt;
}

std::vector<WeightId> weights_read(const Op& op) {
  Op copy = op;
  return copy_fields(fields_of(copy).weights);
}

}  // namespace lanner
