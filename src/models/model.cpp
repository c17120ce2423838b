#include "models/model.h"

#include <algorithm>

#include "base/error.h"
#include "base/option_name.h"
#include "models/drafters/drafters.h"
#include "models/family.h"
#include "models/files/layout.h"
#include "models/files/open_checkpoint.h"
#include "models/network.h"
#include "models/quantize/quantize.h"
#include "models/rope.h"
#include "program/shared_cache.h"
#include "program/table_size.h"

namespace lanner {
namespace {

Model retrieval_model(models::Network net, Value pooled, bool is_encoder) {
  const Config& config = net.config;
  const Config retrieval = config.section("retrieval");
  const auto at_most = [&](int most, std::string_view key) {
    const int stated = retrieval.size(key, 0);
    return stated > 0 ? std::min(stated, most) : most;
  };
  net.output("pooled", pooled.columns(0, at_most(pooled.width, "dimensions")));
  Program program = std::move(net).finish();
  if (is_encoder) share_one_cache(program);
  const int context =
      at_most(table_size(program, Embed::By::Position).value_or(models::context_length(config)),
              "max_tokens");
  return {.program = std::move(program),
          .family = config.string("model_type"),
          .context_length = context,
          .vocabulary_size = config.size("vocab_size"),
          .task = retrieval.string("pooling") == "score" ? Task::Rerank : Task::Embed,
          .whole_inputs = is_encoder};
}

}  // namespace

Model build_model(const ModelFiles& files, const BuildOptions& options) {
  if (is_draft_head(files)) {
    fail("{} is a draft head, and no whole model; name it with {} beside the model that it is for",
         files.path().string(), option_name("draft"));
  }
  Checkpoint checkpoint = open_checkpoint(files);
  const Config config = checkpoint.config();
  const Family& family = family_of(config);
  if (!options.mix.empty()) checkpoint = quantized(checkpoint, options.mix, options.threads);
  if (family.split_tensors) {
    Tensors tensors = checkpoint.tensors();
    family.split_tensors(checkpoint, tensors);
    checkpoint = checkpoint.with_tensors(std::move(tensors));
  }
  if (!family.is_encoder && !config.flag("is_causal", true)) {
    config.reject("is_causal", "is false, and lanner runs this family only as a decoder");
  }

  for (const auto& [name, weight] : checkpoint.tensors()) {
    if (weight.order) fail("{} reorders its inputs (desc_act), which lanner lacks", weight.name);
  }
  models::Network net(checkpoint, options.context);
  const Value result = family.build(net);
  const std::string predictor = predictor_prefix(config);
  const bool has_predictor = checkpoint.has(predictor + "eh_proj.weight");
  if (has_predictor) checkpoint.ignore(predictor);
  checkpoint.warn_about_unused();
  if (config.has("retrieval")) return retrieval_model(std::move(net), result, family.is_encoder);
  return {.program = std::move(net).finish(result),
          .family = std::string(family.name()),
          .context_length = models::context_length(config),
          .vocabulary_size = result.width,
          .source = checkpoint.source(),
          .predictor = has_predictor && family.predictor_layer
                           ? std::make_shared<Checkpoint>(checkpoint)
                           : nullptr};
}

}  // namespace lanner
