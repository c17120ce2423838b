#include "models/model.h"

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "base/log.h"
#include "base/option_name.h"
#include "models/adapters.h"
#include "models/drafters/drafters.h"
#include "models/family.h"
#include "models/files/layout.h"
#include "models/files/open_checkpoint.h"
#include "models/network.h"
#include "models/quantize/quantize.h"
#include "models/rope.h"
#include "models/vision/open_tower.h"
#include "models/vision/tower.h"
#include "program/shared_cache.h"
#include "program/table_size.h"

namespace lanner {
namespace {

Value project_pooled(models::Network& net, Value x) {
  int number = 2;
  for (const int64_t has_tanh : net.config.section("retrieval").integers("dense_tanh")) {
    const std::string module = str("dense_{}", number++);
    const auto bias = net.checkpoint.has(module + ".bias") ? models::Bias::Yes : models::Bias::No;
    x = net.project(x, module, net.checkpoint.tensor(module + ".weight").rows, bias);
    if (has_tanh) x = net.activate(x, {.kind = Activation::Kind::Softcap, .limit = 1});
  }
  return x;
}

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

// A tower that cannot be read costs only the images, unless it was asked for by name.
void add_tower(Model& model, const ModelFiles& files, const Config& config,
               const BuildOptions& options) {
  try {
    if (const auto opened = open_tower(files, options.mmproj)) {
      model.tower = build_tower(*opened, config, options.image_tokens);
      model.why_no_tower.clear();
    } else if (files.gguf()) {
      model.why_no_tower += ", or its mmproj is not beside it";
    }
  } catch (const Error& error) {
    if (!options.mmproj.empty()) throw;
    model.why_no_tower = error.what();
    log_info("images are off: " + model.why_no_tower);
  }
}

void let_spans_see_themselves(Model& model) {
  const ImageInput::Sight sight = model.tower->input.sight;
  if (sight == ImageInput::Sight::None) return;
  model.whole_span_rows = model.tower->most_rows;
  for (Op& op : model.program.ops) {
    auto* attend = std::get_if<Attend>(&op);
    if (attend) attend->sees_spans = sight == ImageInput::Sight::AllLayers || attend->window > 0;
  }
}

}  // namespace

Model build_model(const ModelFiles& files, const BuildOptions& options) {
  if (is_draft_head(files)) {
    fail("{} is a draft head, and no whole model; name it with {} beside the model that it is for",
         files.path().string(), option_name("draft"));
  }
  AdapterFitter adapters(options.adapters);
  Checkpoint checkpoint =
      open_checkpoint(files, std::bind_front(&AdapterFitter::attach, &adapters));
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

  Model model{.family = std::string(family.name()),
              .context_length = models::context_length(config)};
  if (options.image_tokens > 0 && !config.has("retrieval"))
    add_tower(model, files, config, options);
  models::Network net(checkpoint, options.context);
  if (model.tower) net.images = model.tower->input;
  const Value result = project_pooled(net, family.build(net));
  const std::string predictor = predictor_prefix(config);
  const bool has_predictor = checkpoint.has(predictor + "eh_proj.weight");
  if (has_predictor) checkpoint.ignore(predictor);
  checkpoint.warn_about_unused();
  if (config.has("retrieval")) {
    model = retrieval_model(std::move(net), result, family.is_encoder);
    adapters.take_up(model.program, /*has_tower=*/false);
    return model;
  }
  model.program = std::move(net).finish(result);
  adapters.take_up(model.program, model.tower != nullptr);
  model.vocabulary_size = result.width;
  model.source = checkpoint.source();
  if (has_predictor && family.predictor_layer) {
    model.predictor = std::make_shared<Checkpoint>(checkpoint);
  }
  if (model.tower) let_spans_see_themselves(model);
  return model;
}

}  // namespace lanner
