#include "models/model.h"

#include <algorithm>

#include "base/error.h"
#include "models/families.h"
#include "models/rope.h"

namespace lanner {
namespace {

using namespace models;

struct Family {
  std::string_view model_type;
  Value (*build)(Network&);
};

constexpr Family kFamilies[] = {
    {"bloom", bloom},      //
    {"gemma2", gemma2},    //
    {"gemma3", gemma3},    //
    {"gemma4", gemma4},    //
    {"gpt2", gpt2},        //
    {"gpt_oss", gpt_oss},  //
    {"llama", llama},      //
    {"mistral", llama},    //
    {"qwen2", qwen2},      //
    {"qwen3", qwen3},      //
    {"qwen3_moe", qwen3_moe},
};

}  // namespace

Model build_model(const Checkpoint& checkpoint) {
  const Config& config = checkpoint.config();
  const std::string type = config.string("model_type");
  const auto* family = std::ranges::find(kFamilies, type, &Family::model_type);
  if (family == std::end(kFamilies)) {
    config.reject("model_type", str("is \"{}\", a family that lanner lacks", type));
  }
  if (!config.flag("is_causal", true)) config.reject("is_causal", "is false: not a text generator");

  Network net(checkpoint);
  const Value logits = family->build(net);
  checkpoint.warn_about_unused();
  return {.program = std::move(net).finish(logits),
          .family = type,
          .context_length = context_length(config),
          .vocabulary_size = logits.width};
}

}  // namespace lanner
