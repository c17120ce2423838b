#include "models/drafters/head_network.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "program/op_description.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

// The frequent tokens are the first quarter of the vocabulary, and its end for the control tokens.
constexpr int kVocabularyPerFrequentToken = 4, kVocabularyPerControlToken = 128;

}  // namespace

HeadNetwork::HeadNetwork(Model model, const Checkpoint& head, const HeadOptions& options)
    : Network(head, options.build.context, std::move(model.program)),
      model_(std::move(model)),
      keeps_bits_(options.keeps_bits) {
  find_model_ends();
}

size_t HeadNetwork::writer_of(Value value) const {
  const auto writes = [&](const Op& op) {
    const std::optional<Value> out = value_written(op);
    return out && out->buffer == value.buffer;
  };
  return std::ranges::find_if(program_.ops, writes) - program_.ops.begin();
}

void HeadNetwork::find_model_ends() {
  const std::vector<Op>& ops = program_.ops;
  model_end_ = ops.size();
  embedding_ = std::get<Embed>(*std::ranges::find_if(ops, [](const Op& op) {
    return std::holds_alternative<Embed>(op) && std::get<Embed>(op).by == Embed::By::Token;
  }));
  size_t last = writer_of(*program_.logits);
  while (!std::holds_alternative<Linear>(ops[last])) last = writer_of(values_read(ops[last])[0]);
  output_ = std::get<Linear>(ops[last]).parts[0].weight;
  // Several streams are mixed between their norm and the output head.
  const auto is_after_layers = [&](size_t op) {
    return program_.buffers[value_written(ops[op])->buffer].layer > program_.layers;
  };
  for (final_norm_ = last; is_after_layers(final_norm_);) {
    if (std::holds_alternative<Norm>(ops[final_norm_])) return;
    final_norm_ = writer_of(values_read(ops[final_norm_])[0]);
  }
  fail("lanner has no draft heads for the family {}", model_.family);
}

void HeadNetwork::refuse(const std::string& why) const {
  fail("the drafter {} was made for another model than {}: {}", checkpoint.source(), model_.source,
       why);
}

void HeadNetwork::expect(std::string_view what, int64_t of_head, int64_t of_model) const {
  if (of_head == of_model) return;
  refuse(str("it expects {} of {}, and the model's is {}", what, of_head, of_model));
}

Value HeadNetwork::renamed(Value value, const Renaming& names) {
  const auto found = names.find(value.buffer);
  return found == names.end() ? value : found->second.columns(value.offset, value.width);
}

Op HeadNetwork::with_new_buffer(Op op, Rows rows, Renaming& names) {
  const OpFields fields = fields_of(op);
  for (Value* value : fields.reads) *value = renamed(*value, names);
  if (Value* out = fields.written) {
    const BufferId old = out->buffer;
    names[old] = *out = add_buffer(program_, out->width, rows);
    program_.buffers.back().layer = program_.buffers[old].layer;
  }
  return op;
}

// The model's ops on picked rows are copied for every row. Pruning drops whichever are not read.
Value HeadNetwork::on_every_row(Value value) {
  if (rows(value) == Rows::All) return value;
  if (!every_row_) {
    Renaming& names = every_row_.emplace();
    std::vector<Op> added;
    for (const Op& op : std::span(program_.ops).first(final_norm_)) {
      const std::optional<Value> out = value_written(op);
      if (!out || rows(*out) == Rows::All) continue;
      if (const auto* pick = std::get_if<PickRows>(&op)) {
        names[out->buffer] = pick->in;
      } else {
        added.push_back(with_new_buffer(op, Rows::All, names));
      }
    }
    if (!keeps_bits_) {
      Value& stream = std::get<Norm>(program_.ops[final_norm_]).in;
      const Value picked = add_buffer(program_, stream.width, Rows::Picked);
      added.emplace_back(PickRows{renamed(std::exchange(stream, picked), names), picked});
    }
    program_.ops.insert(program_.ops.begin() + static_cast<int64_t>(final_norm_), added.begin(),
                        added.end());
    final_norm_ += added.size();
    model_end_ += added.size();
  }
  return renamed(value, *every_row_);
}

Value HeadNetwork::entering(int64_t layer) {
  if (layer < 0 || layer > model_layers()) {
    refuse(str("it reads the input of layer {}, and the model has {}", layer, model_layers()));
  }
  if (std::get<Norm>(program_.ops[final_norm_]).in.width != model_width()) {
    refuse("it reads one residual stream, and the model has several");
  }
  Value stream;
  for (const Op& op : std::span(program_.ops).first(final_norm_)) {
    const std::optional<Value> out = value_written(op);
    if (!out || program_.buffers[out->buffer].layer != layer) continue;
    if (out->width == model_width() && !std::holds_alternative<PickRows>(op)) stream = *out;
  }
  if (stream.width == 0) refuse(str("the model has no residual stream before layer {}", layer));
  return on_every_row(stream);
}

Value HeadNetwork::last_residual() {
  return on_every_row(std::get<Norm>(program_.ops[final_norm_]).in);
}

// The model's own norm stays as it is, to be fused into its output head.
Value HeadNetwork::final_state(Rows wanted) {
  const Norm op = std::get<Norm>(program_.ops[final_norm_]);
  return norm(wanted == Rows::All ? on_every_row(op.in) : op.in, op.spec);
}

Value HeadNetwork::embed_as_model(std::optional<float> scale) {
  return embed(embedding_.table, scale.value_or(embedding_.scale));
}

Layer HeadNetwork::own_layer(int index) const {
  const std::string type = config.strings("layer_types").at(index);
  return {.index = index,
          .prefix = str("layers.{}.", index),
          .type = type,
          .window = type == "sliding_attention" ? config.size("sliding_window") : 0};
}

std::vector<WeightId> HeadNetwork::matrix_parts(std::span<const Value> parts,
                                                const std::string& module, int64_t outputs) {
  int64_t inputs = 0;
  for (const Value part : parts) inputs += part.width;
  Weight whole = checkpoint.matrix(module + ".weight", outputs, inputs);
  const int block = info(whole.format).block_weights;
  if (std::ranges::any_of(parts, [&](Value part) { return part.width % block != 0; })) {
    whole = map_values(whole, std::identity{});
  }
  std::vector<WeightId> matrices;
  for (int64_t first = 0; const Value part : parts) {
    matrices.push_back(weight(slice_cols(whole, first, part.width)));
    first += part.width;
  }
  return matrices;
}

Value HeadNetwork::project_joined(std::span<const Value> parts, const std::string& module,
                                  int64_t outputs, Bias has_bias) {
  const std::vector<WeightId> matrices = matrix_parts(parts, module, outputs);
  Projection first{matrices[0]};
  if (has_bias == Bias::Yes) first.bias = vector(module + ".bias", outputs);
  Value sum = linear(parts[0], first);
  for (size_t i = 1; i < parts.size(); ++i) sum = add(sum, linear(parts[i], {matrices[i]}));
  return sum;
}

// No op joins values. So each is repeated across the whole width, with gates that pass one copy.
Value HeadNetwork::side_by_side(std::span<const Value> parts) {
  constexpr float kWideOpen = 64;
  const auto count = static_cast<int>(parts.size());
  std::vector<float> opening(2 * count - 1, -kWideOpen);
  opening[count - 1] = kWideOpen;
  const Value gates = constant(owned_weight("gates", std::ssize(opening), opening));
  std::optional<Value> sum;
  for (int i = 0; i < count; ++i) {
    sum = Builder::repeat({.in = parts[i],
                           .copies = count,
                           .gates = gates.columns(count - 1 - i, count),
                           .activation = {Activation::Kind::Sigmoid},
                           .residual = sum});
  }
  return sum.value();
}

// Appends the ops [first, end) again, with the same weights and caches.
HeadNetwork::Renaming HeadNetwork::repeat(size_t first, size_t end) {
  Renaming names;
  for (size_t i = first; i < end; ++i) {
    const std::optional<Value> out = value_written(program_.ops[i]);
    program_.ops.push_back(with_new_buffer(program_.ops[i], out ? rows(*out) : Rows::All, names));
  }
  return names;
}

Value HeadNetwork::chain(Value states, const std::function<Value(Value)>& step) {
  const size_t first = program_.ops.size();
  const Value stream = step(recall(states, Recall::From::Before, states.width));
  const size_t end = program_.ops.size();
  keep(states);
  begin_draft();
  const Renaming names = repeat(first, end);
  std::get<Recall>(program_.ops[draft_start_]).in.reset();
  return renamed(stream, names);
}

NormSpec HeadNetwork::gain_of(const std::string& module, int size) {
  NormSpec spec = rms_spec();
  spec.gain = vector(module + ".weight", size);
  return spec;
}

void HeadNetwork::mark_ops(size_t first, size_t end, int pass) {
  for (const Op& op : std::span(program_.ops).subspan(first, end - first)) {
    if (const std::optional<Value> out = value_written(op)) {
      program_.buffers[out->buffer].pass = pass;
      program_.buffers[out->buffer].in_head = true;
    }
  }
}

// Ends the draft pass that began at `first_op`.
void HeadNetwork::score(const Ending& ending, size_t first_op) {
  Value logits = scale(linear(normed(ending), {ending.output}), ending.scale);
  if (ending.softcap > 0) logits = activate(logits, {Activation::Kind::Softcap, ending.softcap});
  if (!ending.tokens.empty()) {
    std::vector<int> columns(model_.vocabulary_size, -1);
    for (int column = 0; const int token : ending.tokens) columns[token] = column++;
    logits = pick_columns(logits, "the draft's columns", columns);
  }
  expect("a vocabulary", logits.width, model_.vocabulary_size);
  if (ending.selection) output("selection", *ending.selection);
  program_.draft_logits.push_back(logits);
  mark_ops(first_op, program_.ops.size(), program_.passes() - 1);
}

Model HeadNetwork::finish_head(DraftHead head, const Ending& ending) && {
  const size_t draft_end = program_.ops.size();
  mark_ops(model_end_, draft_start_, 0);
  score(ending, draft_start_);

  const int vocabulary = model_.vocabulary_size;
  const int common = vocabulary / kVocabularyPerFrequentToken;
  const int control = vocabulary / kVocabularyPerControlToken;
  if (ending.tokens.empty() && control > 0) {
    head.frequent = {.below = common, .from = vocabulary - control};
    const size_t first_op = program_.ops.size();
    const Renaming names = repeat(draft_start_, draft_end);
    Ending narrow = ending;
    narrow.stream = renamed(ending.stream, names);
    if (ending.selection) narrow.selection = renamed(*ending.selection, names);
    narrow.tokens.resize(common + control);
    std::iota(narrow.tokens.begin(), narrow.tokens.begin() + common, 0);
    std::iota(narrow.tokens.begin() + common, narrow.tokens.end(), vocabulary - control);
    const Weight& whole = (*this)[ending.output];
    narrow.output = weight(concat_rows(
        whole.name + " (frequent tokens)",
        {slice_rows(whole, 0, common), slice_rows(whole, vocabulary - control, control)}));
    score(narrow, first_op);
  }
  model_.program = std::move(program_);
  model_.head = std::move(head);
  return std::move(model_);
}

}  // namespace lanner::models
