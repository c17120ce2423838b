#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "engine/load/placement.h"
#include "engine/options.h"
#include "models/model.h"

namespace lanner {

// What a model that is split between a GPU and the CPU takes of the machine's own memory.
struct HostShare {
  Footprint footprint;
  int64_t kv_bytes = 0, free_bytes = 0;
};

// What an engine takes of its device.
struct MemoryPlan {
  Limits limits;
  int chunk_rows = 0;  // of prompts, in a step
  int page_tokens = 0;
  std::vector<int> pages;        // in each cache group
  std::vector<int> draft_pages;  // the same for a draft model, which has the same limits
  int draft_tokens = 0;          // the most that a step checks for one sequence
  Footprint footprint;           // of both models
  int64_t kv_bytes = 0;    // of all pages and state slots; on a CPU they take memory only once used
  int64_t free_bytes = 0;  // before loading
  bool context_was_cut = false;
  std::optional<HostShare> host;

  // How far the cache can be resized: the pages of the model's groups, and then of the draft's.
  std::vector<int> least_pages, most_pages;
  int64_t least_kv_bytes = 0;
  int64_t least_free_bytes = 0;  // with which this context could still be planned
};

// The programs are as the placement takes them. Throws, with the numbers, if the weights or an
// explicit option cannot fit. Reads no weights.
MemoryPlan plan_memory(const Model& model, const Placement& placement, const EngineOptions& options,
                       const Model* draft = nullptr);

// Gives the cache about `bytes`, but no less than one context and no more than it was planned with.
void resize_planned_cache(MemoryPlan& plan, int64_t bytes);

// Whether the device has room beside the models for the cache that the options ask for, or else for
// a typical context.
bool leaves_room(const Model& model, const Placement& placement, const EngineOptions& options,
                 const Model* draft);

}  // namespace lanner
