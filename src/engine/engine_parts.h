#pragma once

#include <memory>
#include <optional>
#include <string>

#include "engine/engine.h"
#include "engine/run/job_maker.h"
#include "engine/run/loop.h"
#include "engine/run/retriever.h"

namespace lanner {

// Each part may refer to those above it.
struct Engine::Parts {
  ModelPlan plan;
  EngineOptions options;
  std::optional<RetrievalConfig> retrieval;  // for a model that does not generate
  ModelMemory held;
  DeviceInfo device;
  std::unique_ptr<ModelText> text;
  AdapterSet adapters;
  std::unique_ptr<MemoryBudget> request_memory;
  std::unique_ptr<JobMaker> job_maker;    // for a model that generates
  std::shared_ptr<PageStore> page_store;  // null unless the options ask for one
  std::string files_stamp;
  std::unique_ptr<PrefixKeeper> keeper;  // null unless it is of use to this model
  std::unique_ptr<Loop> loop;
  std::unique_ptr<Retriever> retriever;  // for any other
};

}  // namespace lanner
