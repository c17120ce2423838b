#pragma once

#include <cstdint>
#include <memory>

#include "engine/engine.h"
#include "engine/stored/page_store.h"

namespace lanner {

// What a model asks of a device that it shares.
struct ModelNeed {
  int64_t bytes = 0;       // that must be free, for its weights and one context
  int context = 0;         // it is the same whichever other models are loaded
  bool takes_all = false;  // the device is too small for all of the model, or of its context
};

// Loads models on one device, within one limit on their memory. `held_bytes` is
// what the models that are loaded hold.
class ModelLoader {
 public:
  // `limit_bytes` may be 0 for none. `is_shared` if there can be more than one model.
  ModelLoader(const EngineOptions& options, int64_t limit_bytes, bool is_shared);

  int64_t free_bytes(int64_t held_bytes) const;
  int64_t first_free_bytes() const { return first_free_bytes_; }  // before any model was loaded
  // `all_bytes` would be free without any model. Throws if that is too little. Reads no weights.
  ModelNeed need_of(const EngineOptions& options, int64_t all_bytes) const;
  std::unique_ptr<Engine> load(const EngineOptions& options, int64_t held_bytes) const;

 private:
  std::unique_ptr<Device> open(const EngineOptions& options) const;

  std::shared_ptr<PageStore> page_store_;  // so that its memory outlasts the engines that share it
  // It says what is free. It is null if the engine is left to open its own devices.
  std::unique_ptr<Device> gauge_;
  int64_t limit_bytes_ = INT64_MAX, first_free_bytes_ = INT64_MAX;
};

// What a plan takes of its device.
int64_t bytes_of_plan(const MemoryPlan& plan);

}  // namespace lanner
