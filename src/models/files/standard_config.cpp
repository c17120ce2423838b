#include "models/files/standard_config.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "models/family.h"

namespace lanner {
namespace {

// The text model's keys under their usual names, with the family's defaults.
Config with_defaults(const Config& written) {
  const Config text = written.has("text_config") ? written.section("text_config") : written;
  const Family& family = family_of(text.has("model_type") ? text : written);

  Json config = text.json();
  config["model_type"] = family.name();
  if (written.flag("tie_word_embeddings")) config["tie_word_embeddings"] = true;
  if (written.has("tie_word_embeddings")) {
    fill(config, "tie_word_embeddings", false);
  }
  for (const auto& [alias, key] : family.aliases) {
    if (text.has(alias)) fill(config, key, text.json().at(alias));
  }
  // A null is not absent here: it turns a window or a cap off.
  const Json defaults = parse_json(family.defaults, family.name());
  for (const auto& [key, value] : defaults.items()) {
    if (!config.contains(key)) config[key] = value;
  }
  return {std::move(config), written.source()};
}

// A `sliding_window_pattern` of N makes every Nth layer a full one, and the rest slide.
std::vector<std::string> layer_types(const Config& config, int layers) {
  std::vector<std::string> types = config.strings("layer_types");
  if (types.empty()) {
    const bool slides = config.has("sliding_window") && config.flag("use_sliding_window", true);
    const int period = config.size("sliding_window_pattern", 0);
    for (int layer = 1; layer <= layers; ++layer) {
      const bool is_full = !slides || (period > 0 && layer % period == 0);
      types.emplace_back(is_full ? kFullLayer : kSlidingLayer);
    }
  }
  if (std::ssize(types) != layers) {
    config.reject("layer_types", str("lists {} layers, not {}", types.size(), layers));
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
  if (rope["rope_type"] == "yarn" || rope["rope_type"] == "llama3" ||
      rope["rope_type"] == "longrope") {
    fill(rope, "original_max_position_embeddings", config.size("max_position_embeddings"));
  }
  return rope;
}

void check_layers(const Config& config, const Family& family) {
  for (const std::string& type : config.strings("layer_types")) {
    if (type == kSlidingLayer) {
      config.size("sliding_window");
    } else if (type != kFullLayer && std::ranges::count(family.other_layer_types, type) == 0) {
      config.reject("layer_types", str("has \"{:.100}\", which is not supported", type));
    }
  }
  // Transformers lets any layer override any key. A family removes the overrides that it honours.
  const Config by_layer = config.section("per_layer_config");
  for (const auto& layer : by_layer.json().items()) {
    const Config own = by_layer.section(layer.key());
    if (own.json().empty()) continue;
    own.reject(own.json().begin().key(), "cannot differ from layer to layer");
  }
}

}  // namespace

void fill(Json& object, std::string_view key, Json value) {
  if (Json& slot = object[std::string(key)]; slot.is_null()) slot = std::move(value);
}

Config standard_config(const Config& written) {
  const Config given = with_defaults(written);
  const Family& family = family_of(given);
  const int hidden = given.size("hidden_size"), heads = given.size("num_attention_heads");
  const int layers = given.size("num_hidden_layers");
  if (layers > kMaxLayers) given.reject("num_hidden_layers", str("must be at most {}", kMaxLayers));

  Json keys = given.json();
  fill(keys, "num_key_value_heads", heads);
  fill(keys, "head_dim", hidden / heads);
  fill(keys, "tie_word_embeddings", false);
  keys["layer_types"] = layer_types(given, layers);
  if (family.has_rope) {
    Json rope = {{kFullLayer, rope_of(given, kFullLayer)},
                 {kSlidingLayer, rope_of(given, kSlidingLayer)}};
    keys["rope_parameters"] = std::move(rope);
    for (const char* old : {"rope_scaling", "rope_theta", "rope_local_base_freq"}) keys.erase(old);
  }
  if (family.complete_config) family.complete_config(given, keys);
  Config config(std::move(keys), written.source());
  check_layers(config, family);
  return config;
}

}  // namespace lanner
