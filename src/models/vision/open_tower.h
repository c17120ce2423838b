#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "checkpoint/model_files.h"
#include "models/vision/tower_family.h"

namespace lanner {

struct Tower;

// A tower's settings and tensors, in the form that tower_family.h describes.
struct TowerCheckpoint {
  const TowerFamily& family;
  Checkpoint checkpoint;
};

// From `mmproj` if that is given, and else from the folder, or from the mmproj beside a GGUF.
// Nothing if there is none. Throws if there is one that lanner cannot read.
std::optional<TowerCheckpoint> open_tower(const ModelFiles& files,
                                          const std::filesystem::path& mmproj = {});

// Checks every shape, and that the tower suits the text model. Reads no matrix.
std::shared_ptr<const Tower> build_tower(const TowerCheckpoint& opened, const Config& text,
                                         int image_tokens);

}  // namespace lanner
