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

Value Network::rotate(Value x, const Layer& layer, int head_size) {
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
  return rope(x, head_size, ropes_[key]);
}

Value Network::logits(Value x) {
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
