#include "models/model.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/dialect.h"
#include "models/families.h"
#include "models/rope.h"
#include "program/shared_cache.h"
#include "program/table_size.h"

namespace lanner {
namespace {

using namespace models;

struct Family {
  std::string_view model_type;
  Value (*build)(Network&);
};

constexpr Family kFamilies[] = {
    {"bert", bert},            //
    {"bloom", bloom},          //
    {"gemma2", gemma2},        //
    {"gemma3", gemma3},        //
    {"gemma4", gemma4},        //
    {"gpt2", gpt2},            //
    {"gpt_oss", gpt_oss},      //
    {"llama", llama},          //
    {"mistral", llama},        //
    {"qwen2", qwen2},          //
    {"qwen3", qwen3},          //
    {"qwen3_5", qwen3_5},      //
    {"qwen3_5_moe", qwen3_5},  //
    {"qwen3_moe", qwen3_moe},  //
    {"roberta", bert},         //
    {"xlm-roberta", bert},     //
};

Model retrieval_model(Network net, Value pooled, bool is_encoder) {
  const Config& config = net.config;
  const Config retrieval = config.section("retrieval");
  const auto at_most = [&](int most, std::string_view key) {
    const int stated = retrieval.size(key, 0);
    return stated > 0 ? std::min(stated, most) : most;
  };
  net.output("pooled", pooled.columns(0, at_most(pooled.width, "dimensions")));
  Program program = std::move(net).finish();
  if (is_encoder) share_one_cache(program);
  const int context = at_most(
      table_size(program, Embed::By::Position).value_or(context_length(config)), "max_tokens");
  return {.program = std::move(program),
          .family = config.string("model_type"),
          .context_length = context,
          .vocabulary_size = config.size("vocab_size"),
          .task = retrieval.string("pooling") == "score" ? Task::Rerank : Task::Embed,
          .whole_inputs = is_encoder};
}

}  // namespace

Model build_model(const Checkpoint& checkpoint) {
  const Config& config = checkpoint.config();
  const std::string type = config.string("model_type");
  const auto* family = std::ranges::find(kFamilies, type, &Family::model_type);
  if (family == std::end(kFamilies)) {
    config.reject("model_type", str("is \"{}\", a family that lanner lacks", type));
  }
  const bool is_encoder = dialect_of(config).is_encoder;
  if (!is_encoder && !config.flag("is_causal", true)) {
    config.reject("is_causal", "is false, and lanner runs this family only as a decoder");
  }

  Network net(checkpoint);
  const Value result = family->build(net);
  checkpoint.warn_about_unused();
  if (config.has("retrieval")) return retrieval_model(std::move(net), result, is_encoder);
  return {.program = std::move(net).finish(result),
          .family = type,
          .context_length = context_length(config),
          .vocabulary_size = result.width};
}

}  // namespace lanner
