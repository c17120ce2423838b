#pragma once

#include <memory>

#include "engine/engine.h"
#include "engine/job_maker.h"
#include "engine/loop.h"

namespace lanner {

// Each part may refer to those above it.
struct Engine::Parts {
  ModelPlan plan;
  DeviceInfo device;
  std::unique_ptr<ModelText> text;
  std::unique_ptr<JobMaker> job_maker;
  std::unique_ptr<Loop> loop;
};

}  // namespace lanner
