#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/checkpoint.h"

namespace lanner {

inline constexpr std::string_view kAdapterConfigFile = "adapter_config.json";
inline constexpr std::string_view kAdapterWeightsFile = "adapter_model.safetensors";
inline constexpr int kMaxAdapterRank = 512;

// A LoRA adapter: a PEFT folder, or a GGUF as llama.cpp's converter writes it.
struct AdapterFile {
  std::string source;
  std::string base_model;    // the id of the model that it says it is for, if it does
  std::string architecture;  // only a GGUF has one
  // For each matrix that it changes, one of zeros with that change, named as a model's file of the
  // same kind would name it. So a model's own layout applies to them.
  Tensors tensors;
  std::optional<Weight> saved_head;  // what the model's output head must be
  std::string tower_module;          // one that it changes in a vision tower, if any
  bool skips_no_layer = false;       // a matrix that it changes in one layer, it changes in all
};

// Refuses by name all that would change the answer but is no plain low rank. `index` becomes its
// WeightChange::adapter.
AdapterFile read_adapter(const std::filesystem::path& path, int index = 0);

// The part of that which needs no weights.
void check_adapter_config(const Config& config);

}  // namespace lanner
