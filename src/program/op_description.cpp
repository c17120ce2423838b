#include "program/op_description.h"

#include <utility>

#include "base/error.h"

namespace lanner {
namespace {

// Walks an op's fields once, for both its description and the addresses of those fields.
class Describer {
 public:
  OpDescription description{};
  OpFields fields;

  explicit Describer(Op& any) {
    std::visit(
        [&](auto& op) {
          const Identity identity = describe(op);
          description.name = identity.name;
          description.reach = identity.reach;
          if constexpr (requires { op.out; }) {
            description.written = op.out;
            fields.written = &op.out;
          }
        },
        any);
  }

 private:
  struct Identity {
    std::string_view name;
    Reach reach;
  };

  Identity describe(Embed& op) {
    use(op.table, WeightRole::Table);
    return {"embed", Reach::Row};
  }

  Identity describe(Splice& op) {
    reads(op.in);
    return {"splice", Reach::Row};
  }

  Identity describe(Norm& op) {
    reads(op.in, op.spec);
    return {"norm", Reach::Row};
  }

  Identity describe(Activate& op) {
    reads(op.in, op.up);
    return {"activate", Reach::Row};
  }

  Identity describe(Combine& op) {
    reads(op.a, op.b);
    return {"combine", Reach::Row};
  }

  Identity describe(Linear& op) {
    reads(op.in, op.norm, op.parts, op.up, op.residual);
    made_by(&Fusions::norm, op.norm.has_value());
    made_by(&Fusions::parts, op.parts.size() > 1 && !op.gated);
    made_by(&Fusions::activation, op.activation.has_value());
    made_by(&Fusions::adapted_activation, op.activation && op.has_adapters());
    made_by(&Fusions::residual, op.residual.has_value());
    return {"linear", Reach::Row};
  }

  Identity describe(SumGroups& op) {
    reads(op.in);
    return {"sum_groups", Reach::Row};
  }

  Identity describe(Repeat& op) {
    reads(op.in, op.gates, op.residual);
    return {"repeat", Reach::Row};
  }

  Identity describe(HeadLinear& op) {
    reads(op.in);
    use(op.weights, WeightRole::Matrix, op.heads);
    return {"head_linear", Reach::Row};
  }

  Identity describe(ChooseBlocks& op) {
    reads(op.queries, op.keys, op.rope);
    fields.cache = &op.cache;
    description.has_effect = true;
    return {"choose_blocks", Reach::Sequence};
  }

  Identity describe(Rope& op) {
    reads(op.in, op.spec);
    return {"rope", Reach::Row};
  }

  Identity describe(KvWrite& op) {
    reads(op.keys, op.values);
    fields.cache = &op.cache;
    description.has_effect = true;
    return {"kv_write", Reach::Sequence};
  }

  Identity describe(Attend& op) {
    reads(op.queries, op.slopes, op.sinks, op.mask, op.value_queries);
    if (op.blocks) reads(op.blocks->list);
    fields.cache = &op.cache;
    description.cache_read = {op.cache, op.heads, op.blocks ? op.blocks->most_keys() : op.window};
    return {"attend", Reach::Sequence};
  }

  Identity describe(Route& op) {
    reads(op.logits, op.expert_scales, op.ranking.biases);
    return {"route", Reach::Row};
  }

  Identity describe(Experts& op) {
    reads(op.in, op.norm, op.routes);
    const double chosen = op.routes.width / 2.0;
    for (Projection* stack : {&op.gate, op.up ? &*op.up : nullptr, &op.down}) {
      if (stack) read(*stack, op.experts, chosen / op.experts);
    }
    reads(op.residual, op.shared);
    if (op.hosted) reads(op.hosted->in);
    made_by(&Fusions::norm, op.norm.has_value());
    made_by(&Fusions::residual, op.residual.has_value());
    made_by(&Fusions::shared_expert, op.shared.has_value());
    return {"experts", Reach::Row};
  }

  Identity describe(PickRows& op) {
    reads(op.in);
    return {"pick_rows", Reach::Step};
  }

  Identity describe(Pool& op) {
    reads(op.in);
    return {"pool", Reach::Step};
  }

  Identity describe(CausalConv& op) {
    reads(op.in, op.taps, op.bias);
    carries(op.state);
    return {"causal_conv", Reach::Sequence};
  }

  Identity describe(DeltaRule& op) {
    reads(op.queries, op.keys, op.values, op.decay, op.strength, op.rates, op.decay_biases);
    carries(op.state);
    return {"delta_rule", Reach::Sequence};
  }

  Identity describe(Keep& op) {
    reads(op.in);
    description.has_effect = true;
    return {"keep", Reach::Sequence};
  }

  Identity describe(Recall& op) {
    reads(op.in);
    return {"recall", Reach::Sequence};
  }

  Identity describe(PickColumns& op) {
    reads(op.in, op.columns);
    return {"pick_columns", Reach::Row};
  }

  Identity describe(SelectiveScan& op) {
    reads(op.values, op.queries, op.keys, op.steps, op.rates, op.step_biases, op.skips);
    carries(op.state);
    return {"selective_scan", Reach::Sequence};
  }

  // A partner may keep a cache of its own, and other ranks wait for this one's part of a sum.
  Identity describe(Handoff& op) {
    reads(op.in);
    description.has_effect = true;
    return {"handoff", Reach::Step};
  }

  Identity describe(NormResidual& op) {
    reads(op.in, op.spec, op.residual);
    made_by(&Fusions::norm_residual);
    return {"norm_residual", Reach::Row};
  }

  Identity describe(GatedNorm& op) {
    reads(op.in, op.spec, op.gate);
    made_by(&Fusions::gated_norm);
    return {"gated_norm", Reach::Row};
  }

  Identity describe(PrepareAttention& op) {
    reads(op.queries, op.query_norm, op.key_norm, op.value_norm, op.rope);
    made_by(&Fusions::prepare_attention);
    return {"prepare_attention", op.write ? describe(*op.write).reach : Reach::Row};
  }

  void made_by(bool Fusions::* fusion, bool is_fused = true) {
    if (is_fused) description.fusions.push_back(fusion);
  }

  void carries(StateId& state) {
    fields.state = &state;
    description.state = state;
    description.has_effect = true;
  }

  void use(WeightId& id, WeightRole role, int experts = 1, double share = 1) {
    fields.weights.push_back(&id);
    description.weights.push_back({id, role, experts, share});
  }

  template <class... Fields>
  void reads(Fields&... all) {
    (read(all), ...);
  }

  void read(Value& value) {
    fields.reads.push_back(&value);
    description.reads.push_back(value);
  }
  void read(WeightId& id) { use(id, WeightRole::Floats); }
  void read(NormSpec& spec) { reads(spec.gain, spec.bias); }
  void read(RopeSpec& spec) { read(spec.frequencies); }
  void read(SharedExpert& mlp) { reads(mlp.gate, mlp.up, mlp.down, mlp.logit); }
  void read(Projection& projection, int experts = 1, double share = 1) {
    use(projection.weight, WeightRole::Matrix, experts, share);
    if (projection.bias) use(*projection.bias, WeightRole::Bias, experts, share);
    for (LowRank& low_rank : projection.low_ranks) {
      use(low_rank.down, WeightRole::LowRank);
      use(low_rank.up, WeightRole::LowRank);
    }
  }
  template <class Field>
  void read(std::vector<Field>& list) {
    for (Field& field : list) read(field);
  }
  template <class Field>
  void read(std::optional<Field>& field) {
    if (field) read(*field);
  }
};

}  // namespace

OpDescription describe_op(const Op& op) {
  Op copy = op;
  return Describer(copy).description;
}

OpFields fields_of(Op& op) { return Describer(op).fields; }

// A pass begins with an op that writes one of its own buffers.
std::vector<OpRange> pass_ranges(const Program& program) {
  std::vector<OpRange> ranges = {{0, static_cast<int>(program.ops.size())}};
  for (int i = 0; i < ranges.back().end && std::ssize(ranges) < program.passes(); ++i) {
    const std::optional<Value> out = value_written(program.ops[i]);
    if (!out || program.buffers[out->buffer].pass < std::ssize(ranges)) continue;
    ranges.push_back({i, std::exchange(ranges.back().end, i)});
  }
  return ranges;
}

std::span<const Op> ops_of_pass(const Program& program, int pass) {
  const auto [first, end] = pass_ranges(program)[pass];
  return std::span(program.ops).subspan(first, end - first);
}

void lacks_op(const Op& op) { fail("this backend lacks the op {}", op_name(op)); }

}  // namespace lanner
