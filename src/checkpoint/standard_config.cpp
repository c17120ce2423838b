#include "checkpoint/standard_config.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/dialect.h"

namespace lanner {
namespace {

constexpr std::pair<const char*, const char*> kAliases[] = {
    {"n_embd", "hidden_size"},
    {"n_embed", "hidden_size"},
    {"n_layer", "num_hidden_layers"},
    {"n_head", "num_attention_heads"},
    {"n_inner", "intermediate_size"},
    {"n_positions", "max_position_embeddings"},
    {"seq_length", "max_position_embeddings"},
    {"layer_norm_eps", "layer_norm_epsilon"},
    {"num_local_experts", "num_experts"},
    {"experts_per_token", "num_experts_per_tok"},
    {"top_k_experts", "num_experts_per_tok"},
    {"expert_intermediate_size", "moe_intermediate_size"},
};

void fill(Json& object, const std::string& key, Json value) {
  if (Json& slot = object[key]; slot.is_null()) slot = std::move(value);
}

void refuse_foreign_quantization(const Config& written) {
  if (!written.has("quantization_config")) return;
  std::string method =
      written.section("quantization_config").string("quant_method", "an unnamed method");
  if (method == "mxfp4") return;
  if (method.size() <= 4) {
    std::ranges::transform(method, method.begin(), [](unsigned char c) { return std::toupper(c); });
  }
  fail(
      "{}: the weights are quantized with {}, which lanner cannot read; use the original model "
      "(with --quantize, if need be) or a GGUF of it",
      written.source(), method);
}

// The text model's keys under their usual names, with the family's defaults.
Config with_defaults(const Config& written) {
  const Config text = written.has("text_config") ? written.section("text_config") : written;
  const FamilyDialect& dialect = dialect_of_model_type(
      (text.has("model_type") ? text : written).string("model_type"), written.source());
  refuse_foreign_quantization(written);
  refuse_foreign_quantization(text);

  Json config = text.json();
  config["model_type"] = dialect.model_type;
  if (written.flag("tie_word_embeddings")) config["tie_word_embeddings"] = true;
  if (written.has("tie_word_embeddings")) {
    fill(config, "tie_word_embeddings", false);
  }
  for (const auto& [alias, key] : kAliases) {
    if (text.has(alias)) fill(config, key, text.json().at(alias));
  }
  // A null is not absent here: it turns a window or a cap off.
  const Json defaults = parse_json(dialect.defaults, dialect.model_type);
  for (const auto& [key, value] : defaults.items()) {
    if (!config.contains(key)) config[key] = value;
  }
  return {std::move(config), written.source()};
}

std::vector<std::string> layer_types(const Config& config, int layers) {
  std::vector<std::string> types = config.strings("layer_types");
  const bool is_recurrent = dialect_of(config).is_recurrent;
  if (types.empty() && is_recurrent) {
    const int period = config.size("full_attention_interval");
    for (int layer = 1; layer <= layers; ++layer)
      types.emplace_back(layer % period ? kLinearLayer : kFullLayer);
  } else if (types.empty()) {
    const bool slides = config.has("sliding_window") && config.flag("use_sliding_window", true);
    const int period = config.size("sliding_window_pattern", 0);
    // Qwen3-MoE's configs carry max_window_layers, but its model ignores it.
    const int first = config.has("num_experts") ? 0 : config.size("max_window_layers", 0);
    for (int layer = 0; layer < layers; ++layer) {
      const bool full = !slides || layer < first || (period > 0 && (layer + 1) % period == 0);
      types.emplace_back(full ? kFullLayer : kSlidingLayer);
    }
  }
  if (std::ssize(types) != layers) {
    config.reject("layer_types", str("lists {} layers, not {}", types.size(), layers));
  }
  for (const std::string& type : types) {
    if (type == kSlidingLayer) {
      config.size("sliding_window");
    } else if (type != kFullLayer && !(type == kLinearLayer && is_recurrent)) {
      config.reject("layer_types", str("has \"{:.100}\", which is not supported", type));
    }
  }
  return types;
}

Json rope_of(const Config& config, std::string_view layer_type) {
  const bool is_local = layer_type == kSlidingLayer && config.has("rope_local_base_freq");
  const Config parameters = config.section("rope_parameters");
  const bool is_nested = parameters.has(kFullLayer) || parameters.has(kSlidingLayer);
  Json rope = Json::object();
  if (is_nested) {
    rope = parameters.section(layer_type).json();
  } else if (!is_local) {
    rope = parameters.json();
  }
  if (config.has("rope_scaling") && !is_local) {
    const Config scaling = config.section("rope_scaling");
    const Json theta = rope["rope_theta"];
    rope = scaling.json();
    fill(rope, "rope_theta", theta);
  }
  fill(rope, "rope_type", rope.value("type", Json("default")));
  if (rope["rope_theta"].is_null()) {
    rope["rope_theta"] = config.number(is_local ? "rope_local_base_freq" : "rope_theta");
  }
  if (config.has("partial_rotary_factor")) {
    fill(rope, "partial_rotary_factor", config.number("partial_rotary_factor"));
  }
  if (rope["rope_type"] == "yarn" || rope["rope_type"] == "llama3") {
    fill(rope, "original_max_position_embeddings", config.size("max_position_embeddings"));
  }
  return rope;
}

// Gemma 4's full-attention layers have heads of their own, given in one of two ways.
void add_global_heads(const Config& given, Json& config) {
  Json& types = config["layer_types"];
  types.back() = kFullLayer;
  if (!given.flag("attention_k_eq_v") || !given.has("num_global_key_value_heads")) {
    config["num_global_key_value_heads"] = config["num_key_value_heads"];
  }
  if (!given.has("per_layer_config")) return;
  config["global_head_dim"] = config["head_dim"];
  const Config by_layer = given.section("per_layer_config");
  for (const auto& [key, value] : by_layer.json().items()) {
    const auto layer = static_cast<size_t>(layer_of(str(".{}.", key)).value_or(kMaxLayers));
    if (layer >= types.size() || types[layer] != kFullLayer) continue;
    const Config own = by_layer.section(key);
    if (own.has("head_dim")) config["global_head_dim"] = own.size("head_dim");
    if (own.has("num_key_value_heads")) {
      config["num_global_key_value_heads"] = own.size("num_key_value_heads");
    }
  }
}

// Transformers lets any layer override any key; only Gemma 4's heads are known to.
void refuse_other_overrides(const Config& given) {
  const Config by_layer = given.section("per_layer_config");
  for (const auto& layer : by_layer.json().items()) {
    const Config own = by_layer.section(layer.key());
    for (const auto& [key, value] : own.json().items()) {
      if (key != "head_dim" && key != "num_key_value_heads") {
        own.reject(key, "cannot differ from layer to layer");
      }
    }
  }
}

}  // namespace

Config standard_config(const Config& written) {
  const Config given = with_defaults(written);
  const FamilyDialect& dialect = dialect_of(given);
  const int hidden = given.size("hidden_size"), heads = given.size("num_attention_heads");
  const int layers = given.size("num_hidden_layers");
  if (layers > kMaxLayers) given.reject("num_hidden_layers", str("must be at most {}", kMaxLayers));
  refuse_other_overrides(given);

  Json config = given.json();
  fill(config, "num_key_value_heads", heads);
  fill(config, "head_dim", hidden / heads);
  fill(config, "tie_word_embeddings", false);
  config["layer_types"] = layer_types(given, layers);
  if (dialect.has_rope) {
    Json rope = {{kFullLayer, rope_of(given, kFullLayer)},
                 {kSlidingLayer, rope_of(given, kSlidingLayer)}};
    config["rope_parameters"] = std::move(rope);
    for (const char* old : {"rope_scaling", "rope_theta", "rope_local_base_freq"})
      config.erase(old);
  } else {
    fill(config, "intermediate_size", 4 * hidden);
  }
  if (dialect.model_type == "gemma4") add_global_heads(given, config);
  return {std::move(config), written.source()};
}

}  // namespace lanner
