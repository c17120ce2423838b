#include "models/vision/open_tower.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/safetensors.h"
#include "models/files/layout.h"
#include "models/vision/mmproj.h"
#include "models/vision/tower_network.h"
#include "program/shared_cache.h"

namespace lanner {
namespace {

constexpr std::pair<std::string_view, std::string_view> kTowerAliases[] = {
    {"depth", "num_hidden_layers"},       {"num_heads", "num_attention_heads"},
    {"layer_norm_eps", "epsilon"},        {"rms_norm_eps", "epsilon"},
    {"hidden_activation", "hidden_act"},  {"spatial_merge_size", "merge_size"},
    {"pooling_kernel_size", "merge_size"}};

Config image_processor_of(const ModelFiles& files) {
  const Config outer = files.read_json("processor_config.json");
  if (outer.has("image_processor")) return outer.section("image_processor");
  // A processor's class defaults are often another model's, so nothing is assumed.
  constexpr std::string_view kFile = "preprocessor_config.json";
  if (!files.read(kFile)) fail("{} is missing", files.name_of(kFile));
  return files.read_json(kFile);
}

// Pixels become (byte / 255 - mean) / deviation, however the processor splits that up.
void read_levels(const Config& processor, Json& settings) {
  const double range =
      255 *
      (processor.flag("do_rescale", true) ? processor.number("rescale_factor", 1 / 255.0) : 1);
  for (const auto& [key, neutral] : {std::pair{"image_mean", 0.0}, std::pair{"image_std", 1.0}}) {
    std::vector<double> values = Config(settings, processor.source()).numbers(key);
    if (processor.has(key)) values = processor.numbers(key);
    if (!processor.flag("do_normalize", true)) values.assign(Image::kChannels, neutral);
    for (double& value : values) value /= range;
    settings[key] = values;
  }
}

Config settings_of(const TowerFamily& family, const TowerConfigs& given) {
  Json settings = parse_json(family.defaults, family.projector_type);
  const Config& vision = given.vision;
  for (const auto& [key, value] : vision.json().items()) {
    const auto alias =
        std::ranges::find_if(kTowerAliases, [&](auto pair) { return pair.first == key; });
    const std::string name(alias == std::end(kTowerAliases) ? key : alias->second);
    if (settings.contains(name) && !value.is_null()) settings[name] = value;
  }
  if (const Config rope = vision.section("rope_parameters"); rope.has("rope_theta")) {
    settings["rope_theta"] = rope.number("rope_theta");
  }
  if (given.processor.has("resample")) settings["resample"] = given.processor.integer("resample");
  read_levels(given.processor, settings);
  family.read_configs(given, settings);
  return {std::move(settings), str("the vision settings of {}", given.model.source())};
}

std::optional<TowerCheckpoint> open_folders_tower(const ModelFiles& files) {
  const Config model = files.read_json("config.json");
  if (!model.has("vision_config")) return std::nullopt;
  const TowerFamily* family = tower_of_model_type(model.string("model_type", ""));
  if (!family) fail("lanner lacks the vision tower of {:.100}", model.string("model_type", "it"));
  Config settings =
      settings_of(*family, {model, model.section("vision_config"), image_processor_of(files)});

  Tensors tensors = read_safetensors(files, ModelPart::Towers);
  rename_tensors(tensors, {{".self_attn.q_proj.", ".attn_q."},
                           {".self_attn.k_proj.", ".attn_k."},
                           {".self_attn.v_proj.", ".attn_v."},
                           {".gate_proj.", ".ffn_gate."},
                           {".up_proj.", ".ffn_up."},
                           {".down_proj.", ".ffn_down."},
                           {".mlp.ffn_", ".ffn_"}});
  family->from_safetensors(tensors, settings);
  std::erase_if(tensors, [](const auto& entry) { return !is_vision_tensor(entry.first); });
  return TowerCheckpoint{*family, {std::move(settings), std::move(tensors), files.path().string()}};
}

bool has_caches_alike(const Program& program) {
  return std::ranges::all_of(program.caches, [&](const Cache& cache) {
    const Cache& first = program.caches[0];
    return cache.heads == first.heads && cache.key_size == first.key_size &&
           cache.value_size == first.value_size;
  });
}

}  // namespace

std::optional<TowerCheckpoint> open_tower(const ModelFiles& files,
                                          const std::filesystem::path& mmproj) {
  if (!mmproj.empty()) return read_mmproj(mmproj);
  if (!files.gguf()) return open_folders_tower(files);
  const auto found = mmproj_beside(files.path());
  return found ? std::optional(read_mmproj(*found)) : std::nullopt;
}

std::shared_ptr<const Tower> build_tower(const TowerCheckpoint& opened, const Config& text,
                                         int image_tokens) {
  // Network knows a norm's epsilon by these names.
  const Config& settings = opened.checkpoint.config();
  Json keys = settings.json();
  keys["rms_norm_eps"] = keys["layer_norm_epsilon"] = settings.number("epsilon");
  Tensors tensors = opened.checkpoint.tensors();
  if (opened.family.order_for_rope) opened.family.order_for_rope(tensors, settings);
  const Checkpoint checkpoint({std::move(keys), settings.source()}, std::move(tensors),
                              opened.checkpoint.source());
  models::TowerNetwork net(checkpoint, text, image_tokens);
  opened.family.build(net);
  checkpoint.ignore(kBreakTensor);
  checkpoint.warn_about_unused();

  auto tower = std::make_shared<Tower>(std::move(net.tower));
  Program& program = tower->program = std::move(net).finish();
  if (!has_caches_alike(program))
    fail("{}: the tower's blocks differ in shape", checkpoint.source());
  if (!program.caches.empty()) share_one_cache(program);
  for (const NamedValue& output : program.outputs) {
    if (output.value.width == text.size("hidden_size")) continue;
    fail("{} has a tower for a model of width {}, and this one's is {}", checkpoint.source(),
         output.value.width, text.size("hidden_size"));
  }
  return tower;
}

}  // namespace lanner
