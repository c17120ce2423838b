#include "models/vision/mmproj.h"

#include <algorithm>
#include <cctype>
#include <set>
#include <tuple>

#include "base/ascii.h"
#include "base/json.h"
#include "checkpoint/gguf_file.h"
#include "checkpoint/gguf_writer.h"
#include "media/image.h"
#include "models/family.h"
#include "quant/views.h"

namespace lanner {
namespace {

// All of a tower's settings, since GGUF has no key for some.
constexpr std::string_view kTowerSettingsKey = "lanner.tower_settings";
constexpr int kTowerSettingsVersion = 1;

constexpr KeyPair kClipKeys[] = {{"embedding_length", "hidden_size"},
                                 {"block_count", "num_hidden_layers"},
                                 {"attention.head_count", "num_attention_heads"},
                                 {"attention.layer_norm_epsilon", "epsilon", GgufType::F32},
                                 {"patch_size", "patch_size"},
                                 {"image_size", "image_size"},
                                 {"preproc_image_size", "longest_edge"},
                                 {"image_min_pixels", "min_pixels"},
                                 {"image_max_pixels", "max_pixels"}};

std::string clip_key(std::string_view name) { return str("clip.vision.{}", name); }

std::set<std::string> words_of(const std::filesystem::path& file) {
  std::set<std::string> words;
  std::string word;
  for (const char c : lower_case(file.filename().string()) + '.') {
    if (std::isalnum(static_cast<unsigned char>(c))) {
      word += c;
    } else if (!word.empty()) {
      words.insert(std::exchange(word, ""));
    }
  }
  return words;
}

Json settings_in(const GgufMetadata& metadata, const TowerFamily& family) {
  Json settings = parse_json(family.defaults, family.projector_type);
  for (const auto& [gguf, key, type] : kClipKeys) {
    const std::string name = clip_key(gguf);
    if (!metadata.has(name)) continue;
    settings[key] =
        type == GgufType::F32 ? Json(*metadata.number(name)) : Json(*metadata.integer(name));
  }
  if (const auto side = metadata.integer(clip_key(family.merge_key)))
    settings["merge_size"] = *side;
  for (const char* key : {"image_mean", "image_std"}) {
    if (metadata.has(clip_key(key))) settings[key] = metadata.numbers(clip_key(key));
  }
  if (metadata.boolean("clip.use_silu").value_or(false)) settings["hidden_act"] = "silu";
  Json& deep = settings["deepstack_visual_indexes"] = Json::array();
  const std::vector<int64_t> is_deep = metadata.integers(clip_key("is_deepstack_layers"));
  for (size_t block = 0; block < is_deep.size(); ++block) {
    if (is_deep[block] != 0) deep.push_back(block);
  }

  if (const auto text = metadata.string(kTowerSettingsKey)) {
    const std::string source = str("{}: {}", metadata.source(), kTowerSettingsKey);
    const Config own(parse_json(*text, source), source);
    if (own.integer("version") != kTowerSettingsVersion) {
      own.reject("version", "is one that this lanner cannot read; update it");
    }
    settings.update(own.json());
  }
  return settings;
}

// Early converters exchanged the two names.
void put_mlps_right(Tensors& tensors, int64_t width) {
  for (auto& [name, weight] : tensors) {
    constexpr std::string_view kUp = "ffn_up.weight";
    if (!name.ends_with(kUp) || weight.cols == width) continue;
    const std::string prefix = name.substr(0, name.size() - kUp.size());
    for (const char* part : {"weight", "bias"}) {
      const auto up = tensors.find(prefix + "ffn_up." + part);
      const auto down = tensors.find(prefix + "ffn_down." + part);
      if (up != tensors.end() && down != tensors.end()) std::swap(up->second, down->second);
    }
  }
}

MetadataWriter keys_for(const TowerCheckpoint& tower, int text_width) {
  const Config& settings = tower.checkpoint.config();
  MetadataWriter metadata;
  const auto set_size = [&](std::string_view key, int64_t size) {
    metadata.set_number(clip_key(key), GgufType::U32, static_cast<double>(size));
  };
  metadata.set_string("general.architecture", "clip");
  metadata.set_string("general.type", "mmproj");
  metadata.set_string("clip.projector_type", tower.family.projector_type);
  metadata.set_number("clip.has_vision_encoder", GgufType::Bool, 1);
  metadata.set_number(
      settings.string("hidden_act", "") == "silu" ? "clip.use_silu" : "clip.use_gelu",
      GgufType::Bool, 1);
  for (const auto& [gguf, key, type] : kClipKeys) {
    if (settings.has(key)) metadata.set_number(clip_key(gguf), type, settings.number(key));
  }
  set_size(tower.family.merge_key, settings.size("merge_size"));
  set_size("projection_dim", text_width);
  const Tensors& tensors = tower.checkpoint.tensors();
  const auto up = tensors.find("v.blk.0.ffn_up.weight");
  set_size("feed_forward_length", up == tensors.end() ? 0 : up->second.rows);
  for (const char* key : {"image_mean", "image_std"}) {
    std::vector<double> values = settings.numbers(key);
    values.resize(Image::kChannels, values.back());
    metadata.set_numbers(clip_key(key), GgufType::F32, values);
  }
  if (const auto blocks = settings.integers("deepstack_visual_indexes"); !blocks.empty()) {
    std::vector<double> is_deep(settings.size("num_hidden_layers"));
    for (const int64_t block : blocks) is_deep.at(block) = 1;
    metadata.set_numbers(clip_key("is_deepstack_layers"), GgufType::Bool, is_deep);
  }
  Json all = settings.json();
  all["version"] = kTowerSettingsVersion;
  metadata.set_string(kTowerSettingsKey, all.dump());
  return metadata;
}

std::optional<int64_t> added_token_id(const ModelFiles& files, std::string_view content) {
  const Config tokenizer = files.read_json("tokenizer.json");
  if (!tokenizer.has("added_tokens")) return std::nullopt;
  for (const Json& entry : tokenizer.json().at("added_tokens")) {
    const Config token(entry, tokenizer.source());
    if (token.string("content") == content) return token.integer("id");
  }
  return std::nullopt;
}

}  // namespace

bool is_vision_tensor(std::string_view name) {
  return name.starts_with("v.") || (name.starts_with("mm.") && !name.starts_with("mm.a."));
}

// An mmproj suits a model if its name says nothing that the model's does not, formats aside. One
// that says more is likelier to be meant, and then one of 16 bits.
std::optional<std::filesystem::path> mmproj_beside(const std::filesystem::path& model) {
  std::vector folders = {std::filesystem::absolute(model).parent_path()};
  // Repositories keep the parts of each split model in a folder.
  if (gguf_parts(model.filename().string()).size() > 1) folders.push_back(folders[0].parent_path());
  const std::set<std::string> own = words_of(model);
  std::optional<std::tuple<bool, size_t, bool, std::filesystem::path>> best;
  for (const auto& folder : folders) {
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
      std::set<std::string> words = words_of(entry.path());
      if (entry.path().extension() != ".gguf" || words.erase("mmproj") == 0) continue;
      const bool is_16_bits = words.contains("f16") || words.contains("bf16");
      for (const char* word : {"model", "f16", "bf16", "f32", "q8", "0"}) words.erase(word);
      const bool is_ours = entry.path().filename() == mmproj_path_for(model).filename();
      if (!std::ranges::includes(own, words) || entry.path().filename() == model.filename())
        continue;
      best = std::max(best,
                      std::optional(std::tuple{is_ours, words.size(), is_16_bits, entry.path()}));
    }
  }
  return best ? std::optional(std::get<std::filesystem::path>(*best)) : std::nullopt;
}

std::filesystem::path mmproj_path_for(const std::filesystem::path& model) {
  std::string name = "mmproj-" + model.filename().string();
  if (model.extension() != ".gguf") name += ".gguf";
  return model.parent_path() / name;
}

TowerCheckpoint read_mmproj(const std::filesystem::path& path) {
  const GgufFile file(path);
  const GgufMetadata& metadata = file.header.metadata;
  auto type = metadata.string(clip_key("projector_type"));
  if (!type) type = metadata.string("clip.projector_type");
  if (!type) fail("{} is not an mmproj: it has no clip.projector_type", path.string());
  const TowerFamily* family = tower_of_projector_type(*type);
  if (!family) fail("{}: lanner lacks the projector type \"{:.100}\"", path.string(), *type);
  Config settings(settings_in(metadata, *family), path.string());
  Tensors tensors = file.tensors();
  std::erase_if(tensors, [](const auto& entry) { return !is_vision_tensor(entry.first); });
  put_mlps_right(tensors, settings.size("hidden_size"));
  return {*family, {std::move(settings), std::move(tensors), path.string()}};
}

void write_mmproj(const TowerCheckpoint& tower, const ModelFiles& files, const Checkpoint& text,
                  const std::filesystem::path& path) {
  const TowerFamily& family = tower.family;
  const Config& settings = tower.checkpoint.config();
  Tensors tensors = tower.checkpoint.tensors();
  if (const auto id =
          family.break_token.empty() ? std::nullopt : added_token_id(files, family.break_token)) {
    tensors[std::string(kBreakTensor)] = slice_rows(text.tensor("embed_tokens.weight"), *id, 1);
  }
  const int64_t side = settings.size("patch_size"), width = settings.size("hidden_size");
  TensorShapes shapes;
  for (auto& [name, weight] : tensors) {
    const bool is_square = family.has_square_patches && name.starts_with("v.patch_embd.weight");
    const bool is_table = name == "v.position_embd.weight";
    if (is_square) shapes[name] = {side, side, Image::kChannels, width};
    if (is_table && family.position_tables > 1) {
      shapes[name] = {width, weight.rows / family.position_tables, family.position_tables};
    }
    // Other programs have kernels for these only in f32.
    if (is_square || is_table || weight.rows == 1) weight = map_values(weight, std::identity{});
  }
  write_gguf_file(keys_for(tower, text.config().size("hidden_size")), tensors, 0, path, shapes);
}

}  // namespace lanner
