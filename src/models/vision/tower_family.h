#pragma once

#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"

// A tower's equations read one form of checkpoint, whatever its files. The tensors have the names
// and layouts of a GGUF mmproj, such as `v.blk.0.attn_q.weight` and `mm.0.bias`. The config is
// flat, and has the keys of the family's defaults with image_mean, image_std and resample.

namespace lanner {

namespace models {
class TowerNetwork;
}

// Where a folder says how its model sees.
struct TowerConfigs {
  Config model, vision, processor;
};

// All that lanner knows of one kind of tower. Each is defined in models/families/towers.
struct TowerFamily {
  std::vector<std::string_view> model_types;  // of the whole model's config
  std::string_view projector_type;            // of a GGUF
  // A JSON object of its settings. A vision config's keys of the same names replace them.
  std::string_view defaults;
  // Settings that lie elsewhere or have other names.
  void (*read_configs)(const TowerConfigs& given, Json& settings) = nullptr;
  // From Transformers' names, less any `model.`, and layouts. The usual names in a block are done.
  void (*from_safetensors)(Tensors& tensors, const Config& settings) = nullptr;

  std::string_view merge_key = "projector.scale_factor";  // a GGUF's name for merge_size
  bool has_square_patches = true;  // a GGUF has their matrix as [outputs, 3, side, side]
  int position_tables = 1;         // stacked in v.position_embd.weight
  // A token whose embedding other programs want as v.token_embd.img_break.
  std::string_view break_token;

  // Makes rope pair column i of a head with i + size / 2. A written GGUF does not see it.
  void (*order_for_rope)(Tensors& tensors, const Config& settings) = nullptr;
  void (*build)(models::TowerNetwork& net) = nullptr;
};

// Null if lanner has none.
const TowerFamily* tower_of_model_type(std::string_view model_type);
const TowerFamily* tower_of_projector_type(std::string_view projector_type);

}  // namespace lanner
