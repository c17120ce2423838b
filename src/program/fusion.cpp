#include "program/fusion.h"

#include <algorithm>
#include <array>
#include <map>
#include <tuple>
#include <utility>

#include "program/op_description.h"
#include "program/prune.h"

// A pass rewrites the last op of a pattern to do the work of the others, which pruning then drops.
// Buffers are written once, so doing an op's work later never changes what it reads.

namespace lanner {
namespace {

// Who writes and reads each buffer, as of the start of a pass.
class Graph {
 public:
  explicit Graph(Program& program)
      : program_(program), writer_(program.buffers.size(), -1), reads_(program.buffers.size()) {
    for (int i = 0; i < std::ssize(program.ops); ++i) {
      const OpFields fields = fields_of(program.ops[i]);
      for (const Value* value : fields.reads) ++reads_[value->buffer];
      if (fields.written) writer_[fields.written->buffer] = i;
    }
    for (const NamedValue& output : program.outputs) ++reads_[output.value.buffer];
    if (program.logits) ++reads_[program.logits->buffer];
    for (const Value logits : program.draft_logits) ++reads_[logits.buffer];
  }

  int reads(Value value) const { return reads_[value.buffer]; }
  int position(Value value) const { return writer_[value.buffer]; }

  // The op of this kind that writes exactly `value`.
  template <class Kind>
  const Kind* writer(Value value) const {
    if (position(value) < 0) return nullptr;
    const Kind* op = std::get_if<Kind>(&program_.ops[position(value)]);
    return op && op->out == value ? op : nullptr;
  }

  // The same, if nothing else reads it.
  template <class Kind>
  const Kind* private_writer(Value value) const {
    return reads(value) == 1 ? writer<Kind>(value) : nullptr;
  }

 private:
  const Program& program_;
  std::vector<int> writer_, reads_;
};

bool is_plain(const Linear* op) {
  return op && op->parts.size() == 1 && !op->norm && !op->activation && !op->residual;
}

bool is_rms_over(const Norm* op, int group) {
  return op && op->spec.kind == NormSpec::Kind::Rms && op->group == group && !op->own_gains;
}

const Combine* as_sum(const Op& op) {
  const auto* combine = std::get_if<Combine>(&op);
  return combine && combine->kind == Combine::Kind::Add && combine->b ? combine : nullptr;
}

// Each way to see a sum as a branch plus a residual, with the branch computed last coming first.
std::array<std::pair<Value, Value>, 2> branches(const Graph& graph, const Combine& sum) {
  Value early = sum.a, late = *sum.b;
  if (graph.position(early) > graph.position(late)) std::swap(early, late);
  return {{{late, early}, {early, late}}};
}

// If `value` comes from a per-head RMS norm that nothing else reads, steps it back to the input.
std::optional<NormSpec> take_head_norm(const Graph& graph, Value& value, int head_size) {
  const Norm* norm = graph.private_writer<Norm>(value);
  if (!is_rms_over(norm, head_size)) return std::nullopt;
  value = norm->in;
  return norm->spec;
}

// Queries and keys share one RopeSpec, so either both give up their Rope or neither does.
std::optional<RopeSpec> take_rope(const Graph& graph, PrepareAttention& op) {
  const Rope* queries = graph.private_writer<Rope>(op.queries);
  if (!queries || queries->head_size != op.head_size) return std::nullopt;
  if (op.write) {
    const Rope* keys = graph.private_writer<Rope>(op.write->keys);
    if (!keys || keys->head_size != op.head_size || keys->spec != queries->spec)
      return std::nullopt;
    op.write->keys = keys->in;
  }
  op.queries = queries->in;
  return queries->spec;
}

void fuse_prepare_attention(Program& program) {
  const Graph graph(program);
  std::vector<std::optional<Op>> ops;
  std::map<CacheId, size_t> unread_writes;  // indices into `ops`
  for (Op op : program.ops) {
    if (const auto* write = std::get_if<KvWrite>(&op)) unread_writes[write->cache] = ops.size();
    if (auto* attend = std::get_if<Attend>(&op)) {
      const Cache& cache = program.caches[attend->cache];
      const Rows rows = program.buffers[attend->queries.buffer].rows;
      PrepareAttention prepare{.queries = attend->queries, .head_size = cache.key_size};
      if (const auto unread = unread_writes.extract(attend->cache); unread && rows == Rows::All) {
        prepare.write = std::get<KvWrite>(*std::exchange(ops[unread.mapped()], std::nullopt));
      }
      prepare.rope = take_rope(graph, prepare);
      prepare.query_norm = take_head_norm(graph, prepare.queries, cache.key_size);
      if (prepare.write) {
        prepare.key_norm = take_head_norm(graph, prepare.write->keys, cache.key_size);
        prepare.value_norm = take_head_norm(graph, prepare.write->values, cache.value_size);
      }
      if (prepare.write || prepare.rope || prepare.query_norm) {
        attend->queries = prepare.out = add_buffer(program, prepare.queries.width, rows);
        ops.emplace_back(prepare);
      }
    }
    ops.emplace_back(std::move(op));
  }
  program.ops.clear();
  for (std::optional<Op>& op : ops) {
    if (op) program.ops.push_back(std::move(*op));
  }
}

void fuse_norm_residuals(Program& program) {
  const Graph graph(program);
  for (Op& op : program.ops) {
    if (const Combine* sum = as_sum(op)) {
      for (const auto& [branch, residual] : branches(graph, *sum)) {
        const Norm* norm = graph.private_writer<Norm>(branch);
        if (!is_rms_over(norm, branch.width)) continue;
        op = NormResidual{norm->in, norm->spec, residual, sum->scale, sum->out};
        break;
      }
    } else if (const auto* scaling = std::get_if<Combine>(&op); scaling && !scaling->b) {
      const auto* unscaled = graph.private_writer<NormResidual>(scaling->a);
      if (!unscaled || unscaled->scale != 1) continue;
      op = NormResidual{unscaled->in, unscaled->spec, unscaled->residual, scaling->scale,
                        scaling->out};
    }
  }
}

void fuse_gated_norms(Program& program) {
  const Graph graph(program);
  for (Op& op : program.ops) {
    const auto* activate = std::get_if<Activate>(&op);
    const Norm* norm =
        activate && activate->up ? graph.private_writer<Norm>(*activate->up) : nullptr;
    if (!norm || norm->spec.kind != NormSpec::Kind::Rms || norm->spec.bias || norm->own_gains ||
        norm->group > kMaxDeltaHeadSize) {
      continue;
    }
    op = GatedNorm{norm->in,     norm->spec,           norm->group,
                   activate->in, activate->activation, activate->out};
  }
}

bool can_gate(const Program& program, const Linear& gate, const Linear& up) {
  const Projection &a = gate.parts[0], &b = up.parts[0];
  return gate.in == up.in && a.bias.has_value() == b.bias.has_value() &&
         program.weights[a.weight].encoding() == program.weights[b.weight].encoding();
}

template <bool TakesAdapters>
void fuse_activations(Program& program) {
  const Graph graph(program);
  const auto can_take = [](const Linear* op) {
    return is_plain(op) && (TakesAdapters || !op->has_adapters());
  };
  for (Op& op : program.ops) {
    const auto* activate = std::get_if<Activate>(&op);
    const Linear* gate = activate ? graph.private_writer<Linear>(activate->in) : nullptr;
    if (!can_take(gate)) continue;
    Linear fused = *gate;
    fused.activation = activate->activation;
    fused.out = activate->out;
    const Linear* up = activate->up ? graph.private_writer<Linear>(*activate->up) : nullptr;
    if (can_take(up) && can_gate(program, *gate, *up)) {
      fused.parts.push_back(up->parts[0]);
      fused.gated = true;
    } else {
      fused.up = activate->up;
    }
    op = std::move(fused);
  }
}

template <class Kind>
Op with_residual(Kind op, Value residual, Value out) {
  op.residual = residual;
  op.out = out;
  return op;
}

void fuse_residuals(Program& program) {
  const Graph graph(program);
  for (Op& op : program.ops) {
    const Combine* sum = as_sum(op);
    if (!sum || sum->scale != 1) continue;
    for (const auto& [branch, residual] : branches(graph, *sum)) {
      if (const auto* linear = graph.private_writer<Linear>(branch); is_plain(linear)) {
        op = with_residual(*linear, residual, sum->out);
        break;
      }
      if (const auto* experts = graph.private_writer<Experts>(branch);
          experts && !experts->residual && !experts->hosted) {
        op = with_residual(*experts, residual, sum->out);
        break;
      }
    }
  }
}

// If `hidden` is a value times sigmoid(logit), steps it back to that value.
std::optional<Value> take_share(const Graph& graph, Value& hidden) {
  const Combine* scaled = graph.private_writer<Combine>(hidden);
  if (!scaled || scaled->kind != Combine::Kind::Multiply || !scaled->b || scaled->scale != 1) {
    return std::nullopt;
  }
  const Activate* share = graph.private_writer<Activate>(*scaled->b);
  if (!share || share->up || share->out.width != 1 ||
      share->activation.kind != Activation::Kind::Sigmoid) {
    return std::nullopt;
  }
  hidden = scaled->a;
  return share->in;
}

// The MLP that `down` ends, if it is shaped like an expert.
std::optional<SharedExpert> as_shared_expert(const Program& program, const Graph& graph,
                                             const Linear& down, const Experts& experts) {
  Value hidden = down.in;
  const std::optional<Value> logit = take_share(graph, hidden);
  const Linear* gated = graph.private_writer<Linear>(hidden);
  const bool is_mlp = experts.up && gated && gated->gated && gated->in == experts.in &&
                      gated->activation == experts.activation && !down.parts[0].bias &&
                      gated->out.width == program.weights[experts.down.weight].cols;
  if (!is_mlp || gated->has_adapters() || down.has_adapters()) return std::nullopt;
  return SharedExpert{gated->parts[0], gated->parts[1], down.parts[0], logit};
}

void fuse_shared_experts(Program& program) {
  const Graph graph(program);
  for (Op& op : program.ops) {
    auto* experts = std::get_if<Experts>(&op);
    if (!experts || !experts->residual) continue;
    const Linear* down = graph.private_writer<Linear>(*experts->residual);
    if (!down || down->activation) continue;
    experts->shared = as_shared_expert(program, graph, *down, *experts);
    if (experts->shared) experts->residual = down->residual;
  }
}

// A product of long rows with few outputs gives its activation back if it can then join another.
// Alone it leaves most of a device idle for longer than an activation takes.
void free_narrow_parts(Program& program) {
  constexpr int kNarrowOutputs = 512, kLongInputs = 4096;
  const auto has_plain_sibling = [&](const Linear& linear) {
    return std::ranges::any_of(program.ops, [&](const Op& op) {
      const auto* other = std::get_if<Linear>(&op);
      return is_plain(other) && other->in == linear.in;
    });
  };
  for (size_t i = 0; i < program.ops.size(); ++i) {
    auto* linear = std::get_if<Linear>(&program.ops[i]);
    if (!linear || !linear->activation || linear->gated || linear->up ||
        linear->out.width > kNarrowOutputs || linear->in.width < kLongInputs ||
        !has_plain_sibling(*linear)) {
      continue;
    }
    Activate activate{.activation = *std::exchange(linear->activation, {}), .out = linear->out};
    linear->out = activate.in =
        add_buffer(program, activate.out.width, program.buffers[activate.out.buffer].rows);
    program.buffers[activate.in.buffer].pass = program.buffers[activate.out.buffer].pass;
    program.ops.emplace(program.ops.begin() + static_cast<ptrdiff_t>(i) + 1, activate);
  }
}

// Here the first op takes the work: its buffer widens, and the others' readers move into it.
void fuse_parts(Program& program) {
  std::map<std::tuple<BufferId, int, int>, Linear*> first_reader;
  std::map<BufferId, Value> moved;
  const auto follow = [&](Value& value) {
    const auto found = moved.find(value.buffer);
    if (found != moved.end()) value = found->second.columns(value.offset, value.width);
  };
  for (Op& op : program.ops) {
    for (Value* value : fields_of(op).reads) follow(*value);
    auto* linear = std::get_if<Linear>(&op);
    if (!is_plain(linear)) continue;
    if (linear->out == program.logits_of(program.buffers[linear->out.buffer].pass)) continue;
    Linear*& first = first_reader[{linear->in.buffer, linear->in.offset, linear->in.width}];
    if (!first || std::ssize(first->parts) == kMaxLinearParts) {
      first = linear;
      continue;
    }
    moved[linear->out.buffer] = first->out.columns(first->out.width, linear->out.width);
    first->parts.push_back(linear->parts[0]);
    program.buffers[first->out.buffer].width = first->out.width += linear->out.width;
  }
  for (NamedValue& output : program.outputs) follow(output.value);
}

// A norm goes into its readers only if all of them take it, since it would otherwise run anyway.
void fuse_norms(Program& program) {
  const Graph graph(program);
  const auto for_each_taker = [&](const auto& visit) {
    const auto offer = [&](auto* op) {
      const Norm* norm = op && !op->norm ? graph.writer<Norm>(op->in) : nullptr;
      if (norm && is_rms_over(norm, op->in.width)) visit(*op, *norm);
    };
    for (Op& op : program.ops) {
      offer(std::get_if<Linear>(&op));
      if (auto* experts = std::get_if<Experts>(&op); experts && !experts->hosted) offer(experts);
    }
  };
  std::vector<int> takers(program.buffers.size());
  for_each_taker([&](auto&, const Norm& norm) { ++takers[norm.out.buffer]; });
  for_each_taker([&](auto& op, const Norm& norm) {
    if (takers[norm.out.buffer] != graph.reads(norm.out)) return;
    op.in = norm.in;
    op.norm = norm.spec;
  });
}

}  // namespace

Program fuse(Program program, const Fusions& fusions) {
  // Parts come after the patterns that need a Linear to themselves, and norms last, so that parts
  // share one.
  const std::pair<bool, void (*)(Program&)> passes[] = {
      {fusions.prepare_attention, fuse_prepare_attention},
      {fusions.norm_residual, fuse_norm_residuals},
      {fusions.gated_norm, fuse_gated_norms},
      {fusions.activation,
       fusions.adapted_activation ? fuse_activations<true> : fuse_activations<false>},
      {fusions.residual, fuse_residuals},
      {fusions.shared_expert, fuse_shared_experts},
      {fusions.parts, free_narrow_parts},
      {fusions.parts, fuse_parts},
      {fusions.norm, fuse_norms},
  };
  prune(program);
  for (const auto& [wanted, pass] : passes) {
    if (!wanted) continue;
    pass(program);
    prune(program);
  }
  return program;
}

}  // namespace lanner
