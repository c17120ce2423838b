#pragma once

#include <memory>

#include "engine/engine.h"
#include "engine/job_maker.h"
#include "engine/loop.h"
#include "engine/retriever.h"

namespace lanner {

// With its program not yet fused. Reads no matrix.
Model read_model(const ModelFiles& files, const EngineOptions& options);

// Each part may refer to those above it.
struct Engine::Parts {
  ModelPlan plan;
  DeviceInfo device;
  std::unique_ptr<ModelText> text;
  std::unique_ptr<JobMaker> job_maker;  // for a model that generates
  std::unique_ptr<Loop> loop;
  std::unique_ptr<Retriever> retriever;  // for any other
};

}  // namespace lanner
