#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/model_files.h"
#include "checkpoint/stored_tensor.h"

namespace lanner {

inline constexpr std::string_view kSafetensorsFile = "model.safetensors";
inline constexpr std::string_view kSafetensorsIndex = "model.safetensors.index.json";

enum class ModelPart : uint8_t { Text, Towers };

// The tensors of one part of the model in a folder, named without their prefixes but laid out as
// stored. The codes, scales and zeros of a quantized matrix become one weight.
Tensors read_safetensors(const ModelFiles& folder, ModelPart part = ModelPart::Text);

// One file's tensors, under their stored names.
StoredTensors read_safetensors_file(const std::filesystem::path& path);

// Whether a stored name shows that the model has other parts than its text.
bool names_a_text_model(std::string_view name);
// A stored name less its prefixes. Nothing for another part's tensor, or for a stored constant.
std::optional<std::string_view> name_in_part(std::string_view name, bool multimodal,
                                             ModelPart part);

// Throws for a missing or misshapen scale, as that would. Each file need hold only its header.
void check_safetensors_headers(const ModelFiles& folder,
                               std::span<const std::filesystem::path> beginnings);

// The files that an index lists. None of them can leave its folder.
std::vector<std::string> shard_names(std::string_view index_json, const std::string& source);

// Relative, and with no "..".
bool stays_in_folder(std::string_view name);

}  // namespace lanner
