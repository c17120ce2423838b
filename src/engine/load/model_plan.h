#pragma once

#include <optional>

#include "checkpoint/model_files.h"
#include "engine/load/memory_plan.h"
#include "engine/load/tower_plan.h"
#include "engine/options.h"

namespace lanner {

// A model that is ready to load, of which no weight has been read.
struct ModelPlan {
  Placement placement;
  Model model;  // its program is fused, unless the placement has its parts or shards
  MemoryPlan memory;
  std::optional<Model> draft;  // a small model, which has a cache of its own
  std::optional<TowerPlan> tower;
  std::optional<Program> headless;  // until it is known that the model's draft head fits

  const Model* draft_model() const { return draft ? &*draft : nullptr; }
};

// The three stages of a plan, in order. The first comes before any download, so that a mistake in
// the options is reported at once. Only the last depends on the memory that is free.
Placement open_devices(const EngineOptions& options);
void read_models(ModelPlan& plan, const ModelFiles& files, const EngineOptions& options);
void fit_to_memory(ModelPlan& plan, const EngineOptions& options);

// All three, with no rank started. Downloads the model if need be.
ModelPlan plan_model(const EngineOptions& options);

BuildOptions build_options(const EngineOptions& options);
// With its program not yet fused. Reads no matrix.
Model read_model(const ModelFiles& files, const EngineOptions& options, bool with_adapters = false);
// Each adapter's source becomes a path. Downloads them if need be.
EngineOptions with_adapters_located(EngineOptions options);

}  // namespace lanner
