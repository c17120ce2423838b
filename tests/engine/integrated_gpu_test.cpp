#include <gtest/gtest.h>

#include "engine/engine_parts.h"
#include "engine/scripted_backend.h"
#include "engine/tiny_model.h"

namespace lanner {
namespace {

class IntegratedGpu : public ScriptedBackend {
 public:
  using ScriptedBackend::ScriptedBackend;

  DeviceInfo info() const override {
    DeviceInfo info = ScriptedBackend::info();
    info.integrated = true;
    return info;
  }
};

TEST(IntegratedGpu, LeavesHalfOfTheMemoryToTheHost) {
  Script script;
  script.free_bytes = ScriptedBackend::kWeightBytes + 400 * ScriptedBackend::kPageBytes;
  const EngineOptions options{.model = tiny_model_folder(), .context = 64};
  const int64_t half = 200 * ScriptedBackend::kPageBytes;
  EXPECT_GT(Engine(options, std::make_unique<ScriptedBackend>(script)).memory().kv_bytes, half);
  EXPECT_LE(Engine(options, std::make_unique<IntegratedGpu>(script)).memory().kv_bytes, half);
}

}  // namespace
}  // namespace lanner
