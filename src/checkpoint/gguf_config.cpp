#include "checkpoint/gguf_config.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/standard_config.h"

namespace lanner {
namespace {

class ConfigReader {
 public:
  ConfigReader(const GgufMetadata& metadata, const Tensors& tensors)
      : metadata_(metadata), tensors_(tensors), dialect_(dialect_of(metadata)) {}

  Json read() {
    config_["model_type"] = dialect_.model_type;
    copy(kModelKeys, config_);
    layers_ = required("block_count", kMaxLayers);
    hidden_ = required("embedding_length");
    heads_ = required("attention.head_count");
    if (!config_.contains("num_key_value_heads")) config_["num_key_value_heads"] = heads_;
    if (!config_.contains("head_dim")) config_["head_dim"] = hidden_ / heads_;
    if (metadata_.boolean(key("attention.causal")) == false) config_["is_causal"] = false;
    read_tensor_facts();
    read_windows();
    if (dialect_.has_rope) read_rope();
    read_family_facts();
    return std::move(config_);
  }

 private:
  std::string key(std::string_view name) const {
    return str("{}.{}", dialect_.gguf_architecture, name);
  }

  bool has_tensor(int layer, std::string_view role) const {
    return tensors_.contains(str("blk.{}.{}", layer, role));
  }

  int required(std::string_view name, int most = kMaxConfigSize) const {
    const std::vector<int64_t> values = metadata_.integers(key(name));
    if (values.empty()) fail("{}: {} is missing", metadata_.source(), key(name));
    if (values[0] < 1 || values[0] > most) {
      fail("{}: {} is {}; it must be from 1 to {}", metadata_.source(), key(name), values[0], most);
    }
    return static_cast<int>(values[0]);
  }

  // Of a value that differs by layer, this takes the first layer's.
  void copy(std::span<const KeyPair> pairs, Json& into) const {
    for (const KeyPair& pair : pairs) {
      if (pair.type == GgufType::F32) {
        if (const auto value = metadata_.number(key(pair.gguf))) into[pair.config] = *value;
      } else if (const auto values = metadata_.integers(key(pair.gguf)); !values.empty()) {
        into[pair.config] = values[0];
      }
    }
  }

  void read_tensor_facts() {
    const auto embedding = tensors_.find("token_embd.weight");
    if (embedding == tensors_.end())
      fail("{} lacks the tensor token_embd.weight", metadata_.source());
    config_["vocab_size"] = embedding->second.rows;
    config_["tie_word_embeddings"] = !tensors_.contains("output.weight");
    // Two tensors speak for each flag, so that a lost one is an error and not another model.
    config_["attention_bias"] = std::ranges::any_of(tensors_, [](const auto& entry) {
      return entry.first.ends_with(".attn_q.bias") || entry.first.ends_with(".attn_output.bias");
    });
    config_["mlp_bias"] = has_tensor(0, "ffn_up.bias") || has_tensor(0, "ffn_down.bias");
    if (const auto types = tensors_.find("token_types.weight"); types != tensors_.end()) {
      config_["type_vocab_size"] = types->second.rows;
    }
    if (const auto table = tensors_.find("per_layer_token_embd.weight"); table != tensors_.end()) {
      config_["vocab_size_per_layer_input"] = table->second.rows;
    }
    if (config_.value("num_experts", int64_t{0}) == 0) {
      config_.erase("num_experts");
      config_.erase("num_experts_per_tok");
    } else if (dialect_.model_type == "llama") {
      fail("{}: the model family \"mixtral\" (llama with experts) is not supported",
           metadata_.source());
    }
  }

  // The pattern is a period, or says of each layer whether it slides.
  void read_windows() {
    const bool slides = config_.value("sliding_window", int64_t{0}) > 0;
    if (slides) {
      config_["use_sliding_window"] = true;
      config_["max_window_layers"] = 0;
    } else if (dialect_.model_type != "gemma2") {
      config_["sliding_window"] = nullptr;
    }
    const std::string name = key("attention.sliding_window_pattern");
    if (!metadata_.has(name)) return;
    if (!metadata_.values().at(name).is_array) {
      config_["sliding_window_pattern"] = *metadata_.integer(name);
      return;
    }
    for (const int64_t layer_slides : metadata_.integers(name)) {
      config_["layer_types"].push_back(layer_slides ? "sliding_attention" : "full_attention");
    }
  }

  void read_rope() {
    Json rope = Json::object();
    copy(kRopeKeys, rope);
    if (const auto old = metadata_.number(key("rope.scale_linear"))) rope["factor"] = *old;
    const double factor = rope.value("factor", 0.0);
    const auto type = metadata_.string(key("rope.scaling.type")).value_or("linear");
    rope["rope_type"] = type == "none" || factor == 0 ? "default" : type;
    if (dialect_.model_type == "gpt_oss") rope["truncate"] = false;
    const auto turned = metadata_.integer(key("rope.dimension_count"));
    const auto head_dim = config_["head_dim"].get<int64_t>();
    if (turned && (*turned != head_dim || dialect_.is_recurrent))
      rope["partial_rotary_factor"] = 1.0 * *turned / head_dim;

    const bool has_local_rope = dialect_.model_type == "gemma3" || dialect_.model_type == "gemma4";
    Json local = has_local_rope ? Json::object() : rope;
    if (const auto base = metadata_.number(key("rope.freq_base_swa"))) local["rope_theta"] = *base;
    config_["rope_parameters"] = {{"full_attention", rope}, {"sliding_attention", local}};
  }

  void read_family_facts() {
    const std::string_view family = dialect_.model_type;
    if (family == "gemma2" || family == "gemma3") {
      const bool is_27b = layers_ == (family == "gemma2" ? 46 : 62);
      config_["query_pre_attn_scalar"] =
          is_27b ? hidden_ / heads_ : config_["head_dim"].get<int64_t>();
    } else if (family == "gemma4") {
      read_gemma4();
    } else if (family == "qwen3_moe") {
      config_["norm_topk_prob"] = true;
      for (int layer = 0; layer < layers_; ++layer) {
        if (has_tensor(layer, "ffn_up.weight")) config_["mlp_only_layers"].push_back(layer);
      }
    } else if (dialect_.is_recurrent) {
      read_qwen3_5();
    } else if (family == "bloom") {
      // BLOOM has no limit of its own, and converters store its width in place of one.
      const int64_t context = config_.value("max_position_embeddings", int64_t{0});
      if (context == hidden_ && context < 2048) config_.erase("max_position_embeddings");
    }
  }

  // block_count includes the layers that predict further tokens, which lanner does not run.
  void read_qwen3_5() {
    config_["linear_value_head_dim"] = required("ssm.inner_size") / required("ssm.time_step_rank");
    if (metadata_.integer(key("nextn_predict_layers")).value_or(0) == 0) return;
    const int predictors = required("nextn_predict_layers", layers_ - 1);
    config_["num_hidden_layers"] = layers_ - predictors;
    config_["mtp_num_hidden_layers"] = predictors;
  }

  // The last layer always has full attention.
  void read_gemma4() {
    config_["global_head_dim"] = required("attention.key_length");
    config_["head_dim"] = required("attention.key_length_swa");
    config_["enable_moe_block"] = config_.contains("num_experts");
    if (!tensors_.contains("rope_freqs.weight")) {
      fail("{}: the tensor rope_freqs.weight is missing", metadata_.source());
    }
    config_.emplace("hidden_size_per_layer_input", 0);
    const std::vector<int64_t> widths = metadata_.integers(key("feed_forward_length"));
    config_["use_double_wide_mlp"] = !widths.empty() && widths.back() != widths.front();

    const std::vector<int64_t> slides = metadata_.integers(key("attention.sliding_window_pattern"));
    bool some_lack_values = false, full_layer_has_values = false;
    for (int layer = 0; layer < layers_; ++layer) {
      const bool has_values = has_tensor(layer, "attn_v.weight");
      some_lack_values |= has_tensor(layer, "attn_k.weight") && !has_values;
      full_layer_has_values |= has_values && layer < std::ssize(slides) && slides[layer] == 0;
    }
    config_["attention_k_eq_v"] = some_lack_values && !full_layer_has_values;

    const std::vector<int64_t> heads = metadata_.integers(key("attention.head_count_kv"));
    if (heads.size() > 1 && heads.size() == slides.size()) {
      const size_t first_sliding = std::ranges::max_element(slides) - slides.begin();
      config_["num_key_value_heads"] = heads[first_sliding];
      config_["num_global_key_value_heads"] = heads.back();
    }
  }

  const GgufMetadata& metadata_;
  const Tensors& tensors_;
  const FamilyDialect& dialect_;
  Json config_ = Json::object();
  int layers_ = 0, hidden_ = 0, heads_ = 0;
};

}  // namespace

const FamilyDialect& dialect_of(const GgufMetadata& metadata) {
  const auto architecture = metadata.string("general.architecture");
  if (!architecture) fail("{}: general.architecture is missing", metadata.source());
  return dialect_of_architecture(*architecture, metadata.source());
}

Config gguf_config(const GgufMetadata& metadata, const Tensors& tensors) {
  const std::string& source = metadata.source();
  Config config = standard_config({ConfigReader(metadata, tensors).read(), source});
  const auto patch = metadata.string(kConfigPatchKey);
  if (!patch) return config;
  Json patched = config.json();
  patched.merge_patch(parse_json(*patch, str("{}: {}", source, kConfigPatchKey)));
  return standard_config({std::move(patched), source});
}

}  // namespace lanner
