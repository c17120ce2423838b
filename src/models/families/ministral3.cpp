// Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with their position p:
//
//   q *= 1 + llama_4_scaling_beta * ln(1 + floor(p / original context))
//
// The GGUFs of Mistral Small 3.1 and 3.2 have the same architecture, and use neither.

#include "base/json.h"
#include "base/rounded_math.h"
#include "models/family.h"
#include "models/files/gguf_config.h"
#include "models/files/gguf_keys.h"
#include "models/files/standard_config.h"
#include "models/layers.h"

namespace lanner::models {
namespace {

constexpr std::string_view kGrowthKey = "attention.temperature_scale";
constexpr std::string_view kYarnStrengthKey = "rope.scaling.yarn_log_multiplier";

// Nothing if every position of the context has the scale 1.
std::optional<WeightId> query_scales(Network& net) {
  const Config rope = net.config.section("rope_parameters").section(kFullLayer);
  if (rope.number("llama_4_scaling_beta", 0) == 0) return std::nullopt;
  const float growth = positive(rope, "llama_4_scaling_beta");
  const int original = rope.size("original_max_position_embeddings");
  if (net.context <= original) return std::nullopt;
  std::vector<float> scales(std::min(net.context, kMaxConfigSize));
  for (int position = 0; position < std::ssize(scales); ++position) {
    const int contexts_before = position / original;
    scales[position] = 1 + growth * rounded_log1p(contexts_before);
  }
  return net.weight(owned_weight("query_scales", 1, scales));
}

Value ministral3(Network& net) {
  return pre_norm_decoder(net, {.position_scales = query_scales(net)}, dense_mlp);
}

// A GGUF states only mscale_all_dim, and takes mscale to be 1.
void read_ministral3(GgufConfigReader& file) {
  for (Json& rope : file.config["rope_parameters"]) {
    rope["llama_4_scaling_beta"] = file.metadata.number(file.key(kGrowthKey)).value_or(0);
    if (const auto strength = file.metadata.number(file.key(kYarnStrengthKey))) {
      rope["mscale"] = 1;
      rope["mscale_all_dim"] = *strength;
    }
  }
}

void write_ministral3(GgufKeyWriter& file) {
  const Config rope = file.rope(kFullLayer);
  if (const double growth = rope.number("llama_4_scaling_beta", 0); growth != 0) {
    file.metadata.set_number(file.key(kGrowthKey), GgufType::F32, growth);
    file.set_size("rope.scaling.original_context_length",
                  rope.size("original_max_position_embeddings"));
  }
  if (rope.number("mscale", 0) == 1 && !rope.has("attention_factor")) {
    file.metadata.set_number(file.key(kYarnStrengthKey), GgufType::F32,
                             rope.number("mscale_all_dim", 0));
  }
}

}  // namespace

extern const Family kMinistral3{
    .model_types = {"ministral3"},
    .defaults = R"({"max_position_embeddings": 262144, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
                    "num_key_value_heads": 8, "head_dim": 128,
                    "rope_parameters": {"rope_type": "yarn", "factor": 16, "mscale": 1,
                                        "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
                                        "original_max_position_embeddings": 16384}})",
    .gguf = {.architecture = "mistral3",
             .interleaves_rope = true,
             .read = read_ministral3,
             .write = write_ministral3},
    .build = ministral3,
};

}  // namespace lanner::models
