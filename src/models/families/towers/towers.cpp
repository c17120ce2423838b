#include <algorithm>

#include "models/vision/tower_family.h"

namespace lanner {
namespace models {

extern const TowerFamily kGemma3Tower, kGemma4Tower, kGemma4Patches, kIdefics3Tower, kPixtralTower,
    kQwenTower;

}  // namespace models
namespace {

constexpr const TowerFamily* kTowers[] = {&models::kGemma3Tower,   &models::kGemma4Tower,
                                          &models::kGemma4Patches, &models::kIdefics3Tower,
                                          &models::kPixtralTower,  &models::kQwenTower};

}  // namespace

const TowerFamily* tower_of_model_type(std::string_view model_type) {
  for (const TowerFamily* family : kTowers) {
    if (std::ranges::count(family->model_types, model_type) > 0) return family;
  }
  return nullptr;
}

const TowerFamily* tower_of_projector_type(std::string_view projector_type) {
  for (const TowerFamily* family : kTowers) {
    if (family->projector_type == projector_type) return family;
  }
  return nullptr;
}

}  // namespace lanner
