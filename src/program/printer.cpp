#include "program/printer.h"

#include "base/error.h"
#include "program/op_description.h"
#include "program/partner.h"

namespace lanner {
namespace {

// Each op prints as `name(operand, label=operand)`. Fields at their defaults are left out.
class Printer {
 public:
  explicit Printer(const Program& program) : program_(program) {}

  std::string line(const Op& op) const {
    const std::string call =
        str("{}({})", op_name(op), std::visit([&](auto& kind) { return operands(kind); }, op));
    const auto out = value_written(op);
    return out ? str("{} = {}", declare(*out), call) : call;
  }

  std::string declare(Value value) const {
    const bool picked = program_.buffers[value.buffer].rows == Rows::Picked;
    return str("{} [{}, {}]", text(value), picked ? "picked" : "rows", value.width);
  }

  std::string text(Value value) const {
    if (value.width == program_.buffers[value.buffer].width) return str("%{}", value.buffer);
    return str("%{}[{}:{}]", value.buffer, value.offset, value.offset + value.width);
  }

 private:
  static std::string list(std::initializer_list<std::string> items) {
    std::string joined;
    for (const std::string& item : items) {
      if (!item.empty()) joined += joined.empty() ? item : ", " + item;
    }
    return joined;
  }

  template <class Number>
  static std::string number(std::string_view label, Number value, int usual = 0) {
    return value == static_cast<Number>(usual) ? "" : str("{}={}", label, value);
  }

  template <class Field>
  std::string field(std::string_view label, const std::optional<Field>& value) const {
    return value ? str("{}={}", label, text(*value)) : "";
  }

  std::string text(WeightId id) const {
    const Weight& weight = program_.weights[id];
    return str("{}:{}", weight.name, weight.encoding().name());
  }
  std::string text(const Projection& projection) const {
    std::string sum = text(projection.weight);
    if (projection.bias) sum += " + " + text(*projection.bias);
    for (const LowRank& low_rank : projection.low_ranks) {
      sum +=
          str(" + adapter {} of rank {}", low_rank.adapter, program_.weights[low_rank.down].rows);
    }
    return sum;
  }
  std::string text(const NormSpec& spec) const {
    return str("{}({})", spec.kind == NormSpec::Kind::Rms ? "rms" : "layer",
               list({field("gain", spec.gain), field("bias", spec.bias),
                     number("epsilon", spec.epsilon)}));
  }
  std::string text(const RopeSpec& spec) const {
    return str("({})", list({text(spec.frequencies), number("factor", spec.factor, 1)}));
  }
  std::string text(const SharedExpert& mlp) const {
    return str("({})",
               list({text(mlp.gate), text(mlp.up), text(mlp.down), field("logit", mlp.logit)}));
  }
  std::string text(const ChosenBlocks& blocks) const {
    return str("{} of {} tokens", text(blocks.list), blocks.tokens);
  }

  std::string text(const Ranking& ranking) const {
    return list({ranking.softmax ? "" : "no softmax", field("biases", ranking.biases),
                 number("groups", ranking.groups, 1), number("kept_groups", ranking.kept_groups, 1),
                 number("leaders", ranking.leaders, 1)});
  }

  std::string text(const KvWrite& op) const { return str("({})", operands(op)); }
  static std::string text(const Activation& activation) {
    switch (activation.kind) {
      case Activation::Kind::Silu: return "silu";
      case Activation::Kind::Sigmoid: return "sigmoid";
      case Activation::Kind::ReluSquared: return "relu_squared";
      case Activation::Kind::SigmoidOfRoot: return "sigmoid_of_root";
      case Activation::Kind::GeluTanh: return "gelu_tanh";
      case Activation::Kind::GeluErf: return "gelu_erf";
      case Activation::Kind::Softcap: return str("softcap({})", activation.limit);
      case Activation::Kind::Clamp: return str("clamp({}, {})", activation.alpha, activation.limit);
      case Activation::Kind::ClampedSwiglu:
        return str("clamped_swiglu(limit={}, alpha={})", activation.limit, activation.alpha);
    }
    __builtin_unreachable();
  }

  std::string operands(const Embed& op) const {
    constexpr const char* kIndexes[] = {"token", "position", "type"};
    return list({text(op.table), kIndexes[static_cast<int>(op.by)], number("scale", op.scale, 1)});
  }
  std::string operands(const Splice& op) const {
    return list({text(op.in), number("first", op.first), op.adds ? "added" : ""});
  }
  std::string operands(const Norm& op) const {
    return list({text(op.in), text(op.spec), number("group", op.group, op.in.width)});
  }
  std::string operands(const Activate& op) const {
    return list({text(op.in), text(op.activation), field("up", op.up)});
  }
  std::string operands(const Combine& op) const {
    const char* sign = op.kind == Combine::Kind::Add ? " + " : " * ";
    return list({text(op.a) + (op.b ? sign + text(*op.b) : ""), number("scale", op.scale, 1)});
  }
  std::string operands(const Linear& op) const {
    std::string parts;
    for (const Projection& part : op.parts) parts = list({parts, text(part)});
    return list({text(op.in), field("norm", op.norm), parts,
                 field(op.gated ? "gated" : "activation", op.activation), field("up", op.up),
                 field("residual", op.residual)});
  }
  std::string operands(const SumGroups& op) const {
    return list({text(op.in), number("group", op.group),
                 op.direction == SumGroups::Direction::Across ? "across" : "within"});
  }

  std::string operands(const Repeat& op) const {
    return list({text(op.in), number("copies", op.copies), field("gates", op.gates),
                 op.gates ? text(op.activation) : "", number("scale", op.scale, 1),
                 field("residual", op.residual)});
  }

  std::string operands(const HeadLinear& op) const {
    return list({text(op.in), number("heads", op.heads), text(op.weights)});
  }

  std::string operands(const ChooseBlocks& op) const {
    return list({text(op.queries), text(op.keys), "rope=" + text(op.rope),
                 number("block_tokens", op.block_tokens), str("cache {}", op.cache)});
  }

  std::string operands(const SelectiveScan& op) const {
    return list({text(op.queries), text(op.keys), text(op.values), "steps=" + text(op.steps),
                 number("groups", op.groups), text(op.rates), text(op.step_biases), text(op.skips),
                 str("state {}", op.state)});
  }

  std::string operands(const Rope& op) const {
    return list({text(op.in), number("head_size", op.head_size), text(op.spec.frequencies),
                 number("factor", op.spec.factor, 1)});
  }
  std::string operands(const KvWrite& op) const {
    return list({str("cache {}", op.cache), text(op.keys), text(op.values)});
  }
  std::string operands(const Attend& op) const {
    return list({text(op.queries), str("cache {}", op.cache), number("heads", op.heads),
                 number("scale", op.scale, 1), number("softcap", op.softcap),
                 number("window", op.window), op.causal ? "" : "bidirectional",
                 op.sees_spans ? "sees spans" : "", field("slopes", op.slopes),
                 field("sinks", op.sinks), field("mask", op.mask),
                 field("value_queries", op.value_queries), field("blocks", op.blocks)});
  }
  std::string operands(const Route& op) const {
    return list({text(op.logits), number("count", op.count), op.renormalize ? "renormalized" : "",
                 field("scales", op.expert_scales), text(op.ranking),
                 number("first_held", op.first_held), number("held", op.held)});
  }
  std::string operands(const Experts& op) const {
    return list({text(op.in), field("norm", op.norm), "routes=" + text(op.routes),
                 number("experts", op.experts), text(op.gate), op.up ? text(*op.up) : "",
                 text(op.down), text(op.activation), field("residual", op.residual),
                 field("shared", op.shared),
                 op.hosted ? op.hosted->host->name() + ", or streamed" : ""});
  }
  std::string operands(const PickRows& op) const { return text(op.in); }
  std::string operands(const Pool& op) const { return text(op.in); }
  std::string operands(const CausalConv& op) const {
    return list({text(op.in), text(op.taps), field("bias", op.bias), op.silu ? "" : "no silu",
                 str("state {}", op.state)});
  }
  std::string operands(const DeltaRule& op) const {
    return list({text(op.queries), text(op.keys), text(op.values), "decay=" + text(op.decay),
                 "strength=" + text(op.strength), number("key_heads", op.key_heads),
                 number("value_heads", op.value_heads), text(op.rates), text(op.decay_biases),
                 str("state {}", op.state)});
  }
  std::string operands(const Keep& op) const { return text(op.in); }
  std::string operands(const Recall& op) const {
    constexpr const char* kPlaces[] = {"kept before", "kept here", "zeros"};
    return list({op.in ? text(*op.in) : "", kPlaces[static_cast<int>(op.from)]});
  }
  std::string operands(const PickColumns& op) const {
    return list({text(op.in), text(op.columns)});
  }
  std::string operands(const Handoff& op) const {
    std::string values;
    for (const Value value : op.in) values = list({values, text(value)});
    return list({values, op.partner->name()});
  }
  std::string operands(const NormResidual& op) const {
    return list({text(op.in), text(op.spec), "residual=" + text(op.residual),
                 number("scale", op.scale, 1)});
  }
  std::string operands(const GatedNorm& op) const {
    return list({text(op.in), text(op.spec), number("group", op.group, op.in.width),
                 "gate=" + text(op.gate), text(op.activation)});
  }
  std::string operands(const PrepareAttention& op) const {
    return list({text(op.queries), number("head_size", op.head_size),
                 field("query_norm", op.query_norm), field("key_norm", op.key_norm),
                 field("value_norm", op.value_norm), field("rope", op.rope),
                 field("write", op.write)});
  }

  const Program& program_;
};

}  // namespace

std::string print_program(const Program& program) {
  const Printer printer(program);
  std::string text;
  for (size_t i = 0; i < program.caches.size(); ++i) {
    const Cache& cache = program.caches[i];
    const int window = program.groups[cache.group].window;
    text += str("cache {}: heads={}, key_size={}, value_size={}{}\n", i, cache.heads,
                cache.key_size, cache.value_size, window == 0 ? "" : str(", window={}", window));
  }
  for (const NamedValue& input : program.inputs) {
    text += str("{} = input {}\n", printer.declare(input.value), input.name);
  }
  for (int pass = 0; pass < program.passes(); ++pass) {
    if (pass > 0) text += str("draft pass {}:\n", pass);
    for (const Op& op : ops_of_pass(program, pass)) text += printer.line(op) + "\n";
    if (const auto logits = program.logits_of(pass)) {
      text += str("logits = {}\n", printer.text(*logits));
    }
  }
  for (const NamedValue& output : program.outputs) {
    text += str("output {} = {}\n", output.name, printer.text(output.value));
  }
  return text;
}

}  // namespace lanner
