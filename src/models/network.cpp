#include "models/network.h"

#include "base/error.h"
#include "base/sizes.h"
#include "models/rope.h"
#include "models/settings.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

Weight as_f32(const Weight& weight) {
  return weight.format == Format::F32 ? weight : map_values(weight, std::identity{});
}

}  // namespace

Network::Network(const Checkpoint& checkpoint, int context, std::optional<Program> earlier)
    : Builder(earlier ? Builder(std::move(*earlier)) : Builder()),
      checkpoint(checkpoint),
      config(checkpoint.config()),
      width(config.size("hidden_size")),
      context(context > 0 ? context : context_length(config)) {}

void Network::for_each_layer(std::string_view list,
                             const std::function<void(const Layer&)>& write) {
  const std::vector<std::string> types = config.strings("layer_types");
  for (int index = 0; index < std::ssize(types); ++index) {
    begin_layer();
    write({.index = index,
           .prefix = str("{}.{}.", list, index),
           .type = types[index],
           .window = types[index] == "sliding_attention" ? config.size("sliding_window") : 0,
           .is_last = index + 1 == std::ssize(types)});
  }
  end_layers();
}

WeightId Network::vector(const std::string& tensor, int64_t size) {
  return weight(as_f32(checkpoint.vector(tensor, size)));
}

Projection Network::projection(const std::string& module, int64_t outputs, int64_t inputs,
                               Bias bias, int64_t stack) {
  const int64_t rows = checked_mul(stack, outputs, module);
  Projection result{weight(checkpoint.matrix(module + ".weight", rows, inputs))};
  if (bias == Bias::Yes) {
    result.bias = weight(as_f32(checkpoint.matrix(module + ".bias", stack, outputs)));
  }
  return result;
}

Value Network::embed_tokens(const std::string& module, float scale) {
  token_table_ = projection(module, config.size("vocab_size"), width, Bias::No).weight;
  const Value x = embed(*token_table_, scale);
  return images ? splice(x) : x;
}

Value Network::add_image_features(Value x, const Layer& layer) {
  if (!images || layer.index >= images->deep_layers) return x;
  return splice(x, (1 + layer.index) * width, /*adds=*/true);
}

Value Network::project(Value x, const std::string& module, int64_t outputs, Bias bias) {
  return linear(x, projection(module, outputs, x.width, bias));
}

NormSpec Network::rms_spec() const { return {.epsilon = positive(config, "rms_norm_eps")}; }

Value Network::rms_norm(Value x, const std::string& module, int group) {
  NormSpec spec = rms_spec();
  spec.gain = vector(module + ".weight", group == 0 ? x.width : group);
  return norm(x, spec, group);
}

Value Network::layer_norm(Value x, const std::string& module) {
  return norm(x, {.kind = NormSpec::Kind::Layer,
                  .epsilon = positive(config, "layer_norm_epsilon"),
                  .gain = vector(module + ".weight", x.width),
                  .bias = vector(module + ".bias", x.width)});
}

RopeSpec Network::rope_spec(const Layer& layer, int head_size) {
  const std::pair key{layer.type, head_size};
  if (!ropes_.contains(key)) {
    auto [rows, factor] = rope_table(checkpoint, layer.type, head_size, context);
    const auto pairs = static_cast<int>(rows.size());
    const bool has_axes = images && images->has_grid_positions();
    for (int pair = 0; has_axes && pair < pairs; ++pair) {
      const int axis = pair % 3, most = axis == 1 ? images->row_pairs : images->column_pairs;
      rows.push_back(static_cast<float>(pair / 3 < most ? axis : 0));
    }
    ropes_[key] = {weight(owned_weight("rope." + layer.type, pairs, rows)), factor, has_axes};
  }
  return ropes_[key];
}

Value Network::rotate(Value x, const Layer& layer, int head_size) {
  return rope(x, head_size, rope_spec(layer, head_size));
}

// One row, the difference of the answers' rows, gives the difference of their logits.
Value Network::judgement(Value x) {
  std::vector<int64_t> answers = config.section("retrieval").integers("answers");
  Weight head = (*this)[token_table_.value()];
  if (answers.empty()) {
    head = checkpoint.matrix("cls.output.weight", 2, width);
    answers = {0, 1};
  } else if (checkpoint.has("lm_head.weight") || !config.flag("tie_word_embeddings")) {
    head = checkpoint.matrix("lm_head.weight", head.rows, width);
  }
  std::vector<float> difference(width), row(width);
  float sign = 1;
  for (const int64_t answer : answers) {
    if (answer < 0 || answer >= head.rows)
      fail("{} has no row {} for an answer", head.name, answer);
    head.decode_rows(answer, row);
    for (int i = 0; i < width; ++i) difference[i] += sign * row[i];
    sign = -1;
  }
  return linear(x, {weight(owned_weight(head.name + " (answers)", width, difference))});
}

Value Network::logits(Value x) {
  if (config.section("retrieval").flag("judges")) return judgement(x);
  if (config.has("retrieval")) {
    checkpoint.ignore("lm_head.");
    return x;
  }
  // A stored head wins over the config's word: fine-tuning can leave it unlike the embedding.
  if (config.flag("tie_word_embeddings") && !checkpoint.has("lm_head.weight")) {
    return linear(x, {token_table_.value()});
  }
  return project(x, "lm_head", config.size("vocab_size"));
}

}  // namespace lanner::models
