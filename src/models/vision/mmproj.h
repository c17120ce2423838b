#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "models/vision/open_tower.h"

// A GGUF's tower is a second GGUF, its mmproj.

namespace lanner {

inline constexpr std::string_view kBreakTensor = "v.token_embd.img_break";

// An mmproj may also hold a tower for sound.
bool is_vision_tensor(std::string_view name);

// Of the files beside a model that are named as an mmproj, the one whose name suits it best.
std::optional<std::filesystem::path> mmproj_beside(const std::filesystem::path& model);
// A name that mmproj_beside prefers.
std::filesystem::path mmproj_path_for(const std::filesystem::path& model);

TowerCheckpoint read_mmproj(const std::filesystem::path& path);

// Matrices keep their format. `text` is the text model in `files`. `path` appears only when whole.
void write_mmproj(const TowerCheckpoint& tower, const ModelFiles& files, const Checkpoint& text,
                  const std::filesystem::path& path);

}  // namespace lanner
