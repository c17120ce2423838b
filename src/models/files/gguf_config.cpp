#include "models/files/gguf_config.h"

#include <algorithm>

#include "base/error.h"
#include "models/files/standard_config.h"
#include "models/rope.h"

namespace lanner {
namespace {

// lanner's first release stored the whole gain as yarn_attn_factor. Only its files have their keys
// in sorted order and name neither the model nor the quantizer.
bool is_from_first_release(const GgufMetadata& metadata) {
  const auto place_in_file = [](const auto& entry) { return entry.first.data(); };
  return !metadata.has("general.name") && !metadata.has("general.quantized_by") &&
         std::ranges::is_sorted(metadata.values(), {}, place_in_file);
}

}  // namespace

GgufConfigReader::GgufConfigReader(const GgufMetadata& metadata, const Tensors& tensors)
    : metadata(metadata), tensors(tensors), family(family_of(metadata)) {
  config["model_type"] = family.name();
  copy(kModelKeys, config);
  copy(family.gguf.keys, config);
  read_layer_count();
  hidden = required("embedding_length");
  heads = required("attention.head_count");
  fill(config, "num_key_value_heads", heads);
  fill(config, "head_dim", hidden / heads);
  if (metadata.boolean(key("attention.causal")) == false) config["is_causal"] = false;
  read_tensor_facts();
  read_windows();
  if (family.has_rope) read_rope();
}

std::string GgufConfigReader::key(std::string_view name) const {
  return str("{}.{}", family.gguf.architecture, name);
}

int GgufConfigReader::required(std::string_view name, int most) const {
  const std::vector<int64_t> values = metadata.integers(key(name));
  if (values.empty()) fail("{}: {} is missing", metadata.source(), key(name));
  if (values[0] < 1 || values[0] > most) {
    fail("{}: {} is {}; it must be from 1 to {}", metadata.source(), key(name), values[0], most);
  }
  return static_cast<int>(values[0]);
}

bool GgufConfigReader::has_tensor(int layer, std::string_view role) const {
  return tensors.contains(str("blk.{}.{}", layer, role));
}

bool GgufConfigReader::has_any_tensor(std::string_view ending) const {
  return std::ranges::any_of(tensors,
                             [&](const auto& entry) { return entry.first.ends_with(ending); });
}

std::vector<int64_t> GgufConfigReader::by_layer(std::string_view name) const {
  std::vector<int64_t> values = metadata.integers(key(name));
  if (values.empty() || (values.size() > 1 && std::ssize(values) < layers)) {
    fail("{}: {} must have a value for each of {} layers", metadata.source(), key(name), layers);
  }
  values.resize(layers, int64_t{values[0]});
  return values;
}

// Of a value that differs by layer, this takes the first layer's.
void GgufConfigReader::copy(std::span<const KeyPair> pairs, Json& into) const {
  for (const KeyPair& pair : pairs) {
    if (pair.type == GgufType::F32) {
      if (const auto value = metadata.number(key(pair.gguf))) into[pair.config] = *value;
    } else if (const auto values = metadata.integers(key(pair.gguf)); !values.empty()) {
      into[pair.config] = values[0];
    }
  }
}

// block_count includes the layers that predict further tokens.
void GgufConfigReader::read_layer_count() {
  layers = required("block_count", kMaxLayers);
  if (metadata.integer(key("nextn_predict_layers")).value_or(0) == 0) return;
  const int predictors = required("nextn_predict_layers", layers - 1);
  layers -= predictors;
  config["num_hidden_layers"] = layers;
  config["mtp_num_hidden_layers"] = predictors;
}

void GgufConfigReader::read_tensor_facts() {
  const auto embedding = tensors.find("token_embd.weight");
  if (embedding == tensors.end()) fail("{} lacks the tensor token_embd.weight", metadata.source());
  config["vocab_size"] = embedding->second.rows;
  const auto types = tensors.find("token_types.weight");
  if (types != tensors.end()) config["type_vocab_size"] = types->second.rows;
  config["tie_word_embeddings"] = !tensors.contains("output.weight");
  // Either of two tensors sets each flag, so that losing one is an error and not another model.
  config["attention_bias"] = has_any_tensor(".attn_q.bias") || has_any_tensor(".attn_output.bias");
  config["mlp_bias"] = has_tensor(0, "ffn_up.bias") || has_tensor(0, "ffn_down.bias");
  if (config.value("num_experts", int64_t{0}) == 0) {
    config.erase("num_experts");
    config.erase("num_experts_per_tok");
  }
}

// The pattern is a period, or says of each layer whether it slides.
void GgufConfigReader::read_windows() {
  if (config.value("sliding_window", int64_t{0}) > 0) {
    config["use_sliding_window"] = true;
  } else {
    config["sliding_window"] = nullptr;
  }
  const std::string name = key("attention.sliding_window_pattern");
  if (!metadata.has(name)) return;
  if (!metadata.values().at(name).is_array) {
    config["sliding_window_pattern"] = *metadata.integer(name);
    return;
  }
  for (const int64_t layer_slides : metadata.integers(name)) {
    config["layer_types"].push_back(layer_slides ? kSlidingLayer : kFullLayer);
  }
}

void GgufConfigReader::read_rope() {
  Json rope = Json::object();
  copy(kRopeKeys, rope);
  if (const auto old = metadata.number(key("rope.scale_linear"))) rope["factor"] = *old;
  const double factor = rope.value("factor", 0.0);
  const auto type = metadata.string(key("rope.scaling.type")).value_or("linear");
  rope["rope_type"] = type == "none" || factor == 0 ? "default" : type;
  if (tensors.contains(models::kLongFactors) || tensors.contains(models::kShortFactors)) {
    rope["rope_type"] = "longrope";
  }
  if (const auto gain = attention_factor(factor)) rope["attention_factor"] = *gain;
  if (const auto turned = metadata.number(key("rope.dimension_count"))) {
    rope["partial_rotary_factor"] = *turned / config["head_dim"].get<double>();
  }
  if (const auto sections = metadata.integers(key("rope.dimension_sections")); !sections.empty()) {
    rope["mrope_section"] = sections;
  }
  Json local = rope;
  if (const auto base = metadata.number(key("rope.freq_base_swa"))) local["rope_theta"] = *base;
  config["rope_parameters"] = {{kFullLayer, rope}, {kSlidingLayer, local}};
}

// A config's attention_factor is YaRN's whole gain, but a GGUF's two keys multiply the usual gain.
std::optional<double> GgufConfigReader::attention_factor(double stretch) const {
  const auto of_rope = metadata.number(key("rope.scaling.attn_factor"));
  const auto of_yarn = metadata.number(key("rope.scaling.yarn_attn_factor"));
  if (!of_rope && !of_yarn) return std::nullopt;
  if (of_yarn && is_from_first_release(metadata)) return of_yarn;
  return models::yarn_gain(stretch) * of_rope.value_or(1) * of_yarn.value_or(1);
}

Config gguf_config(const GgufMetadata& metadata, const Tensors& tensors) {
  const std::string& source = metadata.source();
  GgufConfigReader reader(metadata, tensors);
  if (const auto read = reader.family.gguf.read) read(reader);
  Config config = standard_config({std::move(reader.config), source});
  const auto patch = metadata.string(kConfigPatchKey);
  if (!patch) return config;
  Json patched = config.json();
  patched.merge_patch(parse_json(*patch, str("{}: {}", source, kConfigPatchKey)));
  return standard_config({std::move(patched), source});
}

}  // namespace lanner
