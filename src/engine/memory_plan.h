#pragma once

#include <cstdint>
#include <vector>

#include "engine/options.h"
#include "models/model.h"
#include "program/backend.h"

namespace lanner {

// What an engine takes of its device.
struct MemoryPlan {
  Limits limits;
  int chunk_rows = 0;  // of prompts, in a step
  int page_tokens = 0;
  std::vector<int> pages;  // in each cache group
  Footprint footprint;
  int64_t kv_bytes = 0;    // of all those pages; on a CPU they take memory only once used
  int64_t free_bytes = 0;  // before loading
  bool context_was_cut = false;
};

// `model` has its program fused. Throws, with the numbers, if the weights or an explicit option
// cannot fit. Reads no weights.
MemoryPlan plan_memory(const Model& model, const Backend& backend, const EngineOptions& options);

}  // namespace lanner
