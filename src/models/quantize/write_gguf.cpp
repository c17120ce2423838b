#include "base/log.h"
#include "base/option_name.h"
#include "checkpoint/gguf_file.h"
#include "checkpoint/gguf_writer.h"
#include "models/family.h"
#include "models/files/gguf_keys.h"
#include "models/files/layout.h"
#include "models/files/open_checkpoint.h"
#include "models/quantize/mix.h"
#include "models/quantize/quantize.h"
#include "models/quantize/text_keys.h"
#include "models/vision/mmproj.h"
#include "quant/views.h"

namespace lanner {
namespace {

namespace fs = std::filesystem;

constexpr int kQuantizationVersion = 2;

void check_destination(const ModelFiles& files, const fs::path& path) {
  std::error_code ignored;
  if (!path.has_filename() || (fs::exists(path, ignored) && !fs::is_regular_file(path, ignored))) {
    fail("\"{}\" is not a file; give a name such as model.gguf", path.string());
  }
  // Anything else is likelier to be a slip, such as the model's own config, than meant to be lost.
  if (fs::exists(path, ignored) && path.extension() != ".gguf" &&
      fs::file_size(path, ignored) > 0) {
    fail("{} exists and is not named as a GGUF, so it will not be replaced", path.string());
  }
  for (const std::string& part : gguf_parts(files.path().string())) {
    if (fs::equivalent(part, path, ignored)) {
      fail("{} is the model itself; write to another file, so as not to lose it", path.string());
    }
  }
}

// Latent attention has a matrix for each head.
TensorShapes head_stacks(const Tensors& tensors, const Config& config) {
  const int heads = config.size("num_attention_heads");
  TensorShapes shapes;
  for (const auto& [name, weight] : tensors) {
    if (!name.ends_with(".attn_k_b.weight") && !name.ends_with(".attn_v_b.weight")) continue;
    if (weight.rows % heads != 0)
      fail("{} is not a matrix for each of {} heads", weight.name, heads);
    shapes[name] = {weight.cols, weight.rows / heads, heads};
  }
  return shapes;
}

MetadataWriter metadata_for(const ModelFiles& files, const Config& config, Tensors& tensors) {
  MetadataWriter metadata;
  GgufKeyWriter keys(config, tensors, metadata);
  if (const GgufMetadata* source = files.gguf()) {
    for (const auto& [key, value] : source->values()) {
      if (!key.starts_with("split.") && key != "general.alignment") metadata.set(key, value);
    }
    keys.write_layer_count_and_gain();
    return metadata;
  }
  const auto embedding = tensors.find("token_embd.weight");
  if (embedding == tensors.end() || embedding->second.rows != config.size("vocab_size")) {
    config.reject("vocab_size", "is not the number of the embedding's rows");
  }
  keys.write_all();
  write_text_keys(files, config.size("vocab_size"), keys.family.gguf, metadata);
  return metadata;
}

// Other programs learn from the text model's file how many layers take an image's further features.
void describe_tower(const TowerCheckpoint& tower, const Config& config, MetadataWriter& metadata) {
  const size_t layers = tower.checkpoint.config().integers("deepstack_visual_indexes").size();
  if (layers == 0) return;
  metadata.set_number(str("{}.n_deepstack_layers", family_of(config).gguf.architecture),
                      GgufType::U32, static_cast<double>(layers));
}

// As at load, a tower that cannot be read costs only the images.
std::optional<TowerCheckpoint> sound_tower(const ModelFiles& files, const Config& config) {
  try {
    std::optional<TowerCheckpoint> tower = open_tower(files);
    if (tower) build_tower(*tower, config, 1);
    return tower;
  } catch (const Error& error) {
    log_info(str("no mmproj is written: {}", error.what()));
    return std::nullopt;
  }
}

}  // namespace

std::optional<fs::path> write_quantized_gguf(const ModelFiles& files, std::string_view mix,
                                             int threads, const fs::path& path) {
  if (find_mix(mix).gguf_file_type < 0) fail("a GGUF cannot hold {}", mix);
  check_destination(files, path);
  const Checkpoint original = open_checkpoint(files);
  const Config& config = original.config();
  if (config.has("retrieval") && !files.gguf()) {
    fail("{} embeds or reranks, and lanner writes only generators; use {} when loading it",
         original.source(), option_name("quantize"));
  }
  // Rows move before they are encoded, so that threads get long runs of them.
  const Checkpoint moved = original.with_tensors(in_gguf_row_order(original.tensors(), config));
  const Checkpoint encoded = quantized(moved, mix, threads);
  const Family& family = family_of(config);
  Tensors tensors;
  for (const auto& [name, weight] : encoded.tensors()) {
    const auto gguf_name = family.gguf.gguf_name(name);
    if (!gguf_name) continue;
    tensors[*gguf_name] =
        keeps_full_precision(*gguf_name, weight, family) || is_scaled(weight.format)
            ? map_values(weight, std::identity{})
            : weight;
  }

  MetadataWriter metadata = metadata_for(files, config, tensors);
  metadata.set_number("general.file_type", GgufType::U32, find_mix(mix).gguf_file_type);
  metadata.set_number("general.quantization_version", GgufType::U32, kQuantizationVersion);
  metadata.set_string("general.quantized_by", "lanner");

  const std::optional<TowerCheckpoint> tower = sound_tower(files, config);
  if (tower) check_destination(files, mmproj_path_for(path));
  if (tower) describe_tower(*tower, config, metadata);
  write_gguf_file(metadata, tensors, config.size("num_experts", 0), path,
                  head_stacks(tensors, config));
  if (!tower) return std::nullopt;
  write_mmproj(*tower, files, original, mmproj_path_for(path));
  return mmproj_path_for(path);
}

}  // namespace lanner
