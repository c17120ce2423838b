#include "checkpoint/writer/model_keys.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/json.h"
#include "base/log.h"
#include "checkpoint/gguf_config.h"
#include "checkpoint/gguf_file.h"
#include "checkpoint/standard_config.h"

namespace lanner {
namespace {

constexpr float kStopped = 1e30F;  // the divisor of a pair that does not turn

// Settings that change a model's output and that GGUF may lose, with the values that go unsaid.
constexpr std::string_view kLosable = R"({
  "layer_types": null, "query_pre_attn_scalar": null, "attn_logit_softcapping": null,
  "final_logit_softcapping": null, "norm_topk_prob": null, "hidden_act": "silu",
  "hidden_activation": "gelu_pytorch_tanh", "activation_function": "gelu_new",
  "scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false,
  "apply_residual_connection_post_layernorm": false, "swiglu_limit": null, "swiglu_alpha": 1.702})";
constexpr std::string_view kLosableRope = R"({"rope_type": null, "factor": 1, "truncate": true,
  "mscale": 0, "mscale_all_dim": 0, "partial_rotary_factor": 1})";

bool is_folded_into_divisors(const Config& rope) {
  const std::string type = rope.string("rope_type", "");
  return type == "llama3" || type == "proportional";
}

std::vector<float> rope_divisors(const Config& rope, int head_size) {
  const double factor = rope.number("factor", 1);
  const int turned =
      static_cast<int>(head_size * std::clamp(rope.number("partial_rotary_factor", 1), 0.0, 1.0));
  if (rope.string("rope_type") == "proportional") {
    std::vector<float> divisors(head_size / 2, kStopped);
    std::fill_n(divisors.begin(), turned / 2, static_cast<float>(factor));
    return divisors;
  }
  const double few = rope.number("low_freq_factor"), many = rope.number("high_freq_factor");
  std::vector<float> divisors;
  for (int pair = 0; pair < turned / 2; ++pair) {
    const double turns = rope.size("original_max_position_embeddings") / (2 * std::numbers::pi) /
                         std::pow(rope.number("rope_theta"), 2.0 * pair / turned);
    const double kept = turns <= few ? 0 : std::min(1.0, (turns - few) / (many - few));
    divisors.push_back(static_cast<float>(1 / (kept + (1 - kept) / factor)));
  }
  return divisors;
}

// The values of `wanted` that `got` lacks.
Json differences(std::string_view losable, const Json& wanted, const Json& got) {
  Json patch = Json::object();
  const Json unsaid = parse_json(losable, "the list of settings");
  for (const auto& [key, usual] : unsaid.items()) {
    const Json a = wanted.value(key, usual), b = got.value(key, usual);
    const bool same = a.is_number() && b.is_number() ? a.get<float>() == b.get<float>() : a == b;
    if (!same) patch[key] = a;
  }
  return patch;
}

class KeyWriter {
 public:
  KeyWriter(const Config& config, Tensors& tensors, MetadataWriter& metadata)
      : config_(config), dialect_(dialect_of(config)), tensors_(tensors), metadata_(metadata) {
    for (const std::string& type : config.strings("layer_types"))
      slides_.push_back(type == kSlidingLayer);
  }

  void write() {
    metadata_.set_string("general.architecture", dialect_.gguf_architecture);
    for (const KeyPair& pair : kModelKeys) {
      if (pair.config != "sliding_window" || gguf_has_window()) copy(config_, pair);
    }
    set_size("attention.key_length", full_head_size());
    set_size("attention.value_length", full_head_size());
    if (dialect_.has_rope) write_rope();
    if (is_gemma4()) write_gemma4();
    if (dialect_.is_recurrent) write_qwen3_5();
    if (dialect_.model_type == "gpt_oss") {
      set_size("expert_feed_forward_length", config_.size("intermediate_size"));
    }
    write_patch();
  }

 private:
  bool is_gemma4() const { return dialect_.model_type == "gemma4"; }
  bool any_slides() const { return std::ranges::count(slides_, 1) > 0; }
  // Others' readers take a window only for the families that alternate it with full layers.
  bool gguf_has_window() const {
    return config_.has("sliding_window_pattern") && (any_slides() || is_gemma4());
  }
  int full_head_size() const { return config_.size(is_gemma4() ? "global_head_dim" : "head_dim"); }
  Config rope(std::string_view type) const {
    return config_.section("rope_parameters").section(type);
  }

  std::string key(std::string_view name) const {
    return str("{}.{}", dialect_.gguf_architecture, name);
  }
  void set_size(std::string_view name, double size) {
    metadata_.set_number(key(name), GgufType::U32, size);
  }

  void copy(const Config& from, const KeyPair& pair) {
    if (from.has(pair.config))
      metadata_.set_number(key(pair.gguf), pair.type, from.number(pair.config));
  }

  void write_rope() {
    const Config full = rope(kFullLayer);
    const std::string type = full.string("rope_type");
    const bool is_scaled = type == "linear" || type == "yarn";
    if (is_scaled) metadata_.set_string(key("rope.scaling.type"), type);
    for (const KeyPair& pair : kRopeKeys) {
      if (is_scaled || pair.config == "rope_theta") copy(full, pair);
    }
    const double part = type == "proportional" ? 1 : full.number("partial_rotary_factor", 1);
    set_size("rope.dimension_count", full_head_size() * part);
    if (any_slides())
      copy(rope(kSlidingLayer), {"rope.freq_base_swa", "rope_theta", GgufType::F32});
    if (is_folded_into_divisors(full)) {
      const std::vector<float> divisors = rope_divisors(full, full_head_size());
      if (divisors.empty()) full.reject("partial_rotary_factor", "leaves nothing to turn");
      tensors_["rope_freqs.weight"] =
          owned_weight("rope_freqs.weight", std::ssize(divisors), divisors);
    }
  }

  void write_gemma4() {
    for (const char* name :
         {"attention.key_length", "attention.value_length", "rope.dimension_count"}) {
      set_size(str("{}_swa", name), config_.size("head_dim"));
    }
    const int first_shared =
        config_.size("num_hidden_layers") - config_.size("num_kv_shared_layers", 0);
    std::vector<double> heads, widths;
    for (int layer = 0; layer < std::ssize(slides_); ++layer) {
      heads.push_back(
          config_.size(slides_[layer] != 0 ? "num_key_value_heads" : "num_global_key_value_heads"));
      const bool is_wide = config_.flag("use_double_wide_mlp") && layer >= first_shared;
      widths.push_back(config_.size("intermediate_size") * (is_wide ? 2 : 1));
    }
    metadata_.set_numbers(key("attention.sliding_window_pattern"), GgufType::Bool, slides_);
    metadata_.set_numbers(key("attention.head_count_kv"), GgufType::I32, heads);
    metadata_.set_numbers(key("feed_forward_length"), GgufType::I32, widths);
    set_size("embedding_length_per_layer_input", config_.size("hidden_size_per_layer_input", 0));
  }

  void write_qwen3_5() {
    const std::vector<std::string> types = config_.strings("layer_types");
    set_size("full_attention_interval",
             static_cast<double>(std::ranges::find(types, kFullLayer) - types.begin() + 1));
    set_size("ssm.inner_size",
             1.0 * config_.size("linear_num_value_heads") * config_.size("linear_value_head_dim"));
    // Other readers want the pairs dealt out among an image's three axes, which text makes equal.
    const double pairs =
        std::floor(full_head_size() * rope(kFullLayer).number("partial_rotary_factor", 1) / 2);
    const double sections[] = {std::floor((pairs + 2) / 3), std::floor((pairs + 1) / 3),
                               std::floor(pairs / 3), 0};
    metadata_.set_numbers(key("rope.dimension_sections"), GgufType::I32, sections);
  }

  // Finds what was lost by reading the keys back.
  void write_patch() {
    const std::string header = metadata_.header(0);
    const Config got = gguf_config(parse_gguf_header(header, config_.source()).metadata, tensors_);
    Json patch = differences(kLosable, config_.json(), got.json());
    if (any_slides() && !gguf_has_window())
      patch["sliding_window"] = config_.size("sliding_window");
    for (const char* type : {kFullLayer, kSlidingLayer}) {
      const Config wanted = rope(type);
      if (type == kFullLayer ? is_folded_into_divisors(wanted) : !any_slides()) continue;
      const Config read_back = got.section("rope_parameters").section(type);
      if (differences(kLosableRope, wanted.json(), read_back.json()).empty()) continue;
      patch["rope_parameters"][type] = wanted.json();
      patch["rope_parameters"][type].emplace("truncate", true);
    }
    if (patch.empty()) return;
    metadata_.set_string(kConfigPatchKey, dump_json(patch));
    log_warning(
        str("GGUF has no place for some of this model's settings, so only lanner will apply them: "
            "{:.300}",
            dump_json(patch)));
  }

  const Config& config_;
  const FamilyDialect& dialect_;
  Tensors& tensors_;
  MetadataWriter& metadata_;
  std::vector<double> slides_;  // 1 for each layer that does
};

}  // namespace

void write_model_keys(const Config& config, Tensors& tensors, MetadataWriter& metadata) {
  KeyWriter(config, tensors, metadata).write();
}

}  // namespace lanner
