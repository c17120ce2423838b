#include "parallel/shard.h"

#include <algorithm>
#include <map>
#include <span>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "parallel/cut.h"
#include "program/op_description.h"
#include "program/prune.h"
#include "quant/views.h"

// A value of the model is, on one rank, in one of three forms:
//
//   whole     all of it, the same on every rank
//   part      some of its columns
//   partial   a term, such that the ranks' terms add up to it
//
// Terms are made, carried through additions and summed in the program's order, which is all that
// ranks must agree on. Wholes and parts are made when first needed, from the end backwards.

namespace lanner {
namespace {

Value heads_of(Value value, int heads, Portion portion) {
  const int size = value.width / heads;
  return value.columns(portion.first * size, portion.count * size);
}

// The groups of `size` columns or heads that `portion` touches: 3 to 8 by fours gives groups 0 to
// 2.
Portion covering(Portion portion, int size) {
  const int first = portion.first / size;
  return {first, (portion.first + portion.count - 1) / size + 1 - first};
}

class Sharder {
 public:
  Sharder(const Program& model, int rank, int ranks, std::shared_ptr<Partner> all_reduce)
      : model_(model),
        writers_(model),
        rank_(rank),
        ranks_(ranks),
        all_reduce_(std::move(all_reduce)),
        own_{.weights = model.weights, .groups = model.groups} {}

  Program finish() && {
    const auto head = std::ranges::find_if(model_.ops, [&](const Op& op) {
      const std::optional<Value> out = value_written(op);
      return out && model_.buffers[out->buffer].in_head;
    });
    for (const Op& op : std::span(model_.ops.begin(), head)) visit(op);
    if (model_.logits) sum_terms(*model_.logits);
    if (model_.logits && rank_ == 0) own_.logits = whole(*model_.logits);
    for (const Op& op : std::span(head, model_.ops.end())) copy_cache_for_head(op);
    for (const Op& op : std::span(head, model_.ops.end())) add_to_head(op);
    for (const NamedValue& output : model_.outputs) {
      sum_terms(output.value);
      if (rank_ == 0) own_.outputs.push_back({output.name, whole(output.value)});
    }
    if (rank_ == 0) {
      for (const Value logits : model_.draft_logits) own_.draft_logits.push_back(whole(logits));
      own_.kept_width = model_.kept_width;
    }
    prune(own_);
    return std::move(own_);
  }

 private:
  void visit(const Op& op) {
    if (const auto* combine = std::get_if<Combine>(&op); combine && carry(*combine)) return;
    for (const Value value : values_read(op)) sum_terms(value);

    if (const auto* write = std::get_if<KvWrite>(&op)) latest_writes_[write->cache] = write;
    if (const auto* attend = std::get_if<Attend>(&op)) {
      writes_seen_[attend->out.buffer] = latest_writes_.at(attend->cache);
    }
    if (const auto* embed = std::get_if<Embed>(&op); embed && embed->by == Embed::By::Token) {
      terms_[embed->out.buffer] = term(*embed);
    }
    const std::optional<Cut> cut = find_cut(model_, writers_, op);
    if (cut && ranks_ <= cut->most_ranks()) {
      const Portion portion = cut->portion(rank_, ranks_);
      const auto* linear = std::get_if<Linear>(&op);
      terms_[value_written(op)->buffer] =
          linear ? term(*linear, {portion.first * cut->width, portion.count * cut->width})
                 : term(std::get<Experts>(op), portion);
    }
  }

  // If a draft head reads one of the model's caches, rank 0 also keeps all the heads of that.
  void copy_cache_for_head(const Op& op) {
    const auto* attend = std::get_if<Attend>(&op);
    if (rank_ != 0 || !attend || !latest_writes_.contains(attend->cache)) return;
    head_caches_[attend->cache] =
        store(*latest_writes_.at(attend->cache), {0, model_.caches[attend->cache].heads});
  }

  // A draft head runs whole on rank 0, which has the embeddings and the output head.
  void add_to_head(Op op) {
    const OpFields fields = fields_of(op);
    for (const Value* value : fields.reads) sum_terms(*value);
    if (rank_ != 0) return;
    for (Value* value : fields.reads) *value = whole(*value);
    if (fields.cache) {
      const auto [found, is_new] =
          head_caches_.try_emplace(*fields.cache, static_cast<CacheId>(own_.caches.size()));
      if (is_new) own_.caches.push_back(model_.caches[*fields.cache]);
      *fields.cache = found->second;
    }
    if (!fields.written) return own_.ops.push_back(std::move(op));
    const BufferId buffer = fields.written->buffer;
    wholes_[buffer] = emit(std::move(op));
    own_.buffers.back().pass = model_.buffers[buffer].pass;
  }

  // Terms.

  Value term(Embed op) {
    if (rank_ != 0) {
      op.table = add(owned_weight("zeros", op.out.width, std::vector<float>(op.out.width)));
    }
    return emit(op);
  }

  Value term(Linear op, Portion inputs) {
    op.in = part(op.in.columns(inputs.first, inputs.count));
    op.parts[0].weight = columns(op.parts[0].weight, inputs);
    for (LowRank& low_rank : op.parts[0].low_ranks) low_rank.down = columns(low_rank.down, inputs);
    if (rank_ != 0) op.parts[0].bias.reset();
    return emit(op);
  }

  Value term(Experts op, Portion held) {
    op.in = whole(op.in);
    Route route = std::get<Route>(writers_.of(op.routes));
    route.logits = whole(route.logits);
    route.first_held = held.first;
    route.held = held.count;
    op.routes = emit(route);
    for (Projection* stack : {&op.gate, op.up ? &*op.up : nullptr, &op.down}) {
      if (!stack) continue;
      const auto each = static_cast<int>(own_.weights[stack->weight].rows / op.experts);
      stack->weight = rows(stack->weight, {held.first * each, held.count * each});
      if (stack->bias) stack->bias = rows(*stack->bias, held);
    }
    op.experts = held.count;
    return emit(op);
  }

  std::optional<Value> term_of(std::optional<Value> value) const {
    if (!value || !terms_.contains(value->buffer)) return std::nullopt;
    return terms_.at(value->buffer).columns(value->offset, value->width);
  }

  // Rank 0 adds the residual to its term, where that fuses with the product. Two branches side by
  // side then also need just one sum.
  bool carry(Combine op) {
    const std::optional<Value> a = term_of(op.a), b = term_of(op.b);
    const bool adds = op.kind == Combine::Kind::Add;
    if (adds ? !a && !b : !a || b) return false;
    if (adds && rank_ != 0 && !(a && b)) {
      op.a = a ? *a : *b;
      op.b.reset();
    } else {
      op.a = a ? *a : whole(op.a);
      if (op.b) op.b = b ? *b : whole(*op.b);
    }
    terms_[op.out.buffer] = op.b || op.scale != 1 ? emit(op) : op.a;
    return true;
  }

  void sum_terms(Value value) {
    const auto term = terms_.extract(value.buffer);
    if (!term) return;
    wholes_[value.buffer] = emit(Handoff{
        .in = {term.mapped()}, .partner = all_reduce_, .out = *value_written(writers_.of(value))});
  }

  // Wholes and parts.

  Value whole(Value value) {
    if (!wholes_.contains(value.buffer)) {
      Op op = writers_.of(value);
      const OpFields fields = fields_of(op);
      // Only narrow() gives the rank a cache or a state of its own.
      const bool has_memory = describe_op(op).reach == Reach::Sequence;
      if (!has_memory) {
        for (Value* operand : fields.reads) *operand = whole(*operand);
      }
      wholes_[value.buffer] = has_memory ? part(*fields.written) : emit(op);
    }
    return wholes_.at(value.buffer).columns(value.offset, value.width);
  }

  Value part(Value value) {
    const std::tuple key{value.buffer, value.offset, value.width};
    if (!parts_.contains(key)) {
      Op op = writers_.of(value);
      const auto narrow_op = [&](auto& kind) { return narrow(kind, {value.offset, value.width}); };
      const bool narrowed = !wholes_.contains(value.buffer) && std::visit(narrow_op, op);
      if (narrowed) fields_of(op).written->width = value.width;
      parts_[key] = narrowed ? emit(op) : whole(value);
    }
    return parts_.at(key);
  }

  Value part(Value value, Portion portion) {
    return part(value.columns(portion.first, portion.count));
  }

  // Each of these makes the op write only the `wanted` columns, or returns false.

  // Every rank that needs some of these computes all of it.
  static bool narrow(
      OneOf<Embed, SumGroups, Repeat, Splice, Route, Experts, PickRows, Pool, Handoff> auto&,
      Portion) {
    return false;
  }
  // These write no value, or are made only after sharding.
  static bool narrow(
      OneOf<KvWrite, Keep, Recall, PickColumns, NormResidual, GatedNorm, PrepareAttention> auto&,
      Portion) {
    return false;
  }

  bool narrow(Linear& op, Portion wanted) {
    Projection& projection = op.parts[0];
    op.in = whole(op.in);
    projection.weight = rows(projection.weight, wanted);
    if (projection.bias) projection.bias = columns(*projection.bias, wanted);
    for (LowRank& low_rank : projection.low_ranks) low_rank.up = columns(low_rank.up, wanted);
    return true;
  }

  bool narrow(Activate& op, Portion wanted) {
    op.in = part(op.in, wanted);
    if (op.up) op.up = part(*op.up, wanted);
    return true;
  }

  bool narrow(Combine& op, Portion wanted) {
    if (op.b) op.b = op.b->width == op.a.width ? part(*op.b, wanted) : whole(*op.b);
    op.a = part(op.a, wanted);
    return true;
  }

  bool narrow(Norm& op, Portion wanted) {
    if (!narrow_heads(op.in, op.group, wanted)) return false;
    if (op.own_gains) op.spec.gain = columns(*op.spec.gain, wanted);
    op.own_gains &= wanted.count > op.group;
    return true;
  }

  bool narrow(HeadLinear& op, Portion wanted) {
    const Portion heads = covering(wanted, op.out.width / op.heads);
    op.in = part(heads_of(op.in, op.heads, heads));
    op.weights = rows(op.weights, wanted);
    op.heads = heads.count;
    return true;
  }

  // Every rank makes the whole choice, with a cache of its own.
  bool narrow(ChooseBlocks& op, Portion) {
    op.queries = whole(op.queries);
    op.keys = whole(op.keys);
    own_.caches.push_back(model_.caches[op.cache]);
    op.cache = static_cast<CacheId>(own_.caches.size() - 1);
    return true;
  }

  bool narrow(Rope& op, Portion wanted) { return narrow_heads(op.in, op.head_size, wanted); }

  bool narrow_heads(Value& in, int head_size, Portion wanted) {
    if (wanted.first % head_size != 0 || wanted.count % head_size != 0) return false;
    in = part(in, wanted);
    return true;
  }

  bool narrow(Attend& op, Portion wanted) {
    const Cache& cache = model_.caches[op.cache];
    const Portion heads = covering(wanted, cache.value_size);
    op.queries = part(heads_of(op.queries, op.heads, heads));
    if (op.value_queries) op.value_queries = part(heads_of(*op.value_queries, op.heads, heads));
    if (op.blocks) op.blocks->list = whole(op.blocks->list);
    op.cache = store(*writes_seen_.at(op.out.buffer), covering(heads, op.heads / cache.heads));
    op.heads = heads.count;
    if (op.slopes) op.slopes = columns(*op.slopes, heads);
    if (op.sinks) op.sinks = columns(*op.sinks, heads);
    if (op.mask) op.mask = whole(*op.mask);
    return true;
  }

  // Returns this rank's cache for `heads`, adding the cache and the KvWrite unless they exist. A
  // layer that reads a donor's cache reuses both; one that overwrites an earlier layer's reuses the
  // cache.
  CacheId store(const KvWrite& write, Portion heads) {
    Cache cache = model_.caches[write.cache];
    const int all = std::exchange(cache.heads, heads.count);
    const auto [found, is_new] = caches_.try_emplace({write.cache, heads.first, heads.count},
                                                     static_cast<CacheId>(own_.caches.size()));
    if (is_new) own_.caches.push_back(cache);
    const CacheId id = found->second;
    if (writes_made_[id] != &write) {
      const KvWrite own{id, part(heads_of(write.keys, all, heads)),
                        part(heads_of(write.values, all, heads))};
      own_.ops.emplace_back(own);
      writes_made_[id] = &write;
    }
    return id;
  }

  bool narrow(CausalConv& op, Portion wanted) {
    op.state = narrow_state(op.state, op.out, wanted);
    op.in = part(op.in, wanted);
    op.taps = columns(op.taps, wanted);
    if (op.bias) op.bias = columns(*op.bias, wanted);
    return true;
  }

  bool narrow(DeltaRule& op, Portion wanted) {
    const Portion heads = covering(wanted, op.out.width / op.value_heads);
    const Portion keys{heads.first % op.key_heads, std::min(heads.count, op.key_heads)};
    op.state = narrow_state(op.state, op.out, wanted);
    for (Value* value : {&op.queries, &op.keys}) {
      *value = part(heads_of(*value, op.key_heads, keys));
    }
    for (Value* value : {&op.values, &op.decay, &op.strength}) {
      *value = part(heads_of(*value, op.value_heads, heads));
    }
    op.rates = columns(op.rates, heads);
    op.decay_biases = columns(op.decay_biases, heads);
    op.key_heads = keys.count;
    op.value_heads = heads.count;
    return true;
  }

  bool narrow(SelectiveScan& op, Portion wanted) {
    const Portion heads = covering(wanted, op.value_size());
    const Portion groups = covering(heads, op.heads() / op.groups);
    op.state = narrow_state(op.state, op.out, wanted);
    for (Value* value : {&op.queries, &op.keys}) *value = part(heads_of(*value, op.groups, groups));
    op.values = part(op.values, wanted);
    op.steps = part(op.steps, heads);
    for (WeightId* id : {&op.rates, &op.step_biases, &op.skips}) *id = columns(*id, heads);
    op.groups = groups.count;
    return true;
  }

  StateId narrow_state(StateId state, Value out, Portion wanted) {
    own_.states.push_back({model_.states[state].floats / out.width * wanted.count});
    return static_cast<StateId>(own_.states.size() - 1);
  }

  // The rank's own program.

  // `op.out` still names the model's buffer, and gives the shape of the new one.
  Value emit(Op op) {
    Value& out = *fields_of(op).written;
    const Value made = out = add_buffer(own_, out.width, model_.buffers[out.buffer].rows);
    own_.ops.push_back(std::move(op));
    return made;
  }

  WeightId add(Weight weight) {
    own_.weights.push_back(std::move(weight));
    return static_cast<WeightId>(own_.weights.size() - 1);
  }

  WeightId rows(WeightId id, Portion kept) {
    Weight slice = slice_rows(own_.weights[id], kept.first, kept.count);
    slice.name += str("[{}:{}]", kept.first, kept.first + kept.count);
    return add(std::move(slice));
  }

  WeightId columns(WeightId id, Portion kept) {
    Weight slice = slice_cols(own_.weights[id], kept.first, kept.count);
    slice.name += str("[:,{}:{}]", kept.first, kept.first + kept.count);
    return add(std::move(slice));
  }

  const Program& model_;
  const Writers writers_;
  const int rank_, ranks_;
  const std::shared_ptr<Partner> all_reduce_;
  Program own_;

  // From the model's values and caches to the rank's.
  std::map<BufferId, Value> wholes_, terms_;
  std::map<std::tuple<BufferId, int, int>, Value> parts_;
  std::map<std::tuple<CacheId, int, int>, CacheId> caches_;
  std::map<CacheId, CacheId> head_caches_;

  std::map<CacheId, const KvWrite*> latest_writes_;  // to each of the model's caches
  std::map<BufferId, const KvWrite*> writes_seen_;   // by each Attend, known by its output
  std::map<CacheId, const KvWrite*> writes_made_;    // to each of the rank's caches
};

}  // namespace

Program shard(const Program& program, int rank, int ranks,
              const std::shared_ptr<Partner>& all_reduce) {
  check_cuts(program, ranks);
  return Sharder(program, rank, ranks, all_reduce).finish();
}

}  // namespace lanner
