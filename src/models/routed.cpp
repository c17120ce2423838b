#include "models/routed.h"

#include <algorithm>

#include "base/error.h"
#include "models/files/gguf_config.h"
#include "models/files/gguf_keys.h"
#include "models/settings.h"

namespace lanner::models {
namespace {

constexpr int kSoftmaxGating = 1, kSigmoidGating = 2;  // as a GGUF numbers them

// Without its biases.
Ranking read_ranking(const Config& config) {
  const std::string scoring = config.string("scoring_func");
  const bool softmax = scoring == "softmax";
  if (!softmax && scoring != "sigmoid") {
    config.reject("scoring_func", str("is \"{:.100}\"; lanner has softmax and sigmoid", scoring));
  }
  const std::string method = config.string("topk_method", softmax ? "greedy" : "noaux_tc");
  if (softmax && method == "greedy") return {};
  if (method != (softmax ? "group_limited_greedy" : "noaux_tc")) {
    config.reject("topk_method", str("is \"{:.100}\", which lanner lacks for {}", method, scoring));
  }

  const int experts = config.size("num_experts"), groups = config.size("n_group");
  const int kept = config.size("topk_group");
  if (groups == kept) return {.softmax = softmax};
  const int leaders = softmax ? 1 : 2;
  if (experts % groups != 0 || experts / groups < leaders) {
    config.reject("n_group", str("is {}, which does not suit {} experts", groups, experts));
  }
  if (kept > groups || kept * (experts / groups) < experts_used(config)) {
    config.reject("topk_group", str("is {}, which does not suit {} groups and {} experts a token",
                                    kept, groups, experts_used(config)));
  }
  return {.softmax = softmax, .groups = groups, .kept_groups = kept, .leaders = leaders};
}

}  // namespace

Value route(Network& net, Value x, const Layer& layer, ExpertsSpec& experts) {
  const Config& config = net.config;
  const int count = config.size("num_experts");
  experts.ranking = read_ranking(config);
  experts.renormalize = config.flag("norm_topk_prob");
  if (const float scale = positive(config, "routed_scaling_factor", 1); scale != 1) {
    experts.expert_scales =
        net.weight(owned_weight("routed_scaling_factor", count, std::vector(count, scale)));
  }
  const Value logits = net.project(x, layer / "mlp.gate", count);
  if (!experts.ranking.softmax) {
    experts.ranking.biases = net.vector(layer / "mlp.gate.e_score_correction_bias", count);
    return net.activate(logits, {Activation::Kind::Sigmoid});
  }
  // The model's own code and Transformers disagree on what it would mean.
  if (experts.renormalize) config.reject("norm_topk_prob", "must be false with a softmax");
  return logits;
}

void read_routing(GgufConfigReader& file) {
  const auto integer = [&](std::string_view key) { return file.metadata.integer(file.key(key)); };
  // Only sigmoid routers have biases, and many files do not name the function.
  const bool has_biases = file.has_any_tensor(".exp_probs_b.bias");
  const int64_t gating =
      integer("expert_gating_func").value_or(has_biases ? kSigmoidGating : kSoftmaxGating);
  if (gating != kSoftmaxGating && gating != kSigmoidGating) {
    fail("{}: {} is {}; lanner has 1 (softmax) and 2 (sigmoid)", file.metadata.source(),
         file.key("expert_gating_func"), gating);
  }

  Json& config = file.config;
  config["scoring_func"] = gating == kSoftmaxGating ? "softmax" : "sigmoid";
  config["topk_method"] = gating == kSoftmaxGating ? "group_limited_greedy" : "noaux_tc";
  config["n_group"] = std::max<int64_t>(integer("expert_group_count").value_or(1), 1);
  config["topk_group"] = config["n_group"];
  if (const auto kept = integer("expert_group_used_count"); kept > 0) config["topk_group"] = *kept;
  config["n_shared_experts"] = integer("expert_shared_count").value_or(0);
  config["norm_topk_prob"] = file.metadata.boolean(file.key("expert_weights_norm")).value_or(false);
  config["routed_scaling_factor"] =
      file.metadata.number(file.key("expert_weights_scale")).value_or(1);
}

void write_routing(GgufKeyWriter& file) {
  const Config& config = file.config;
  const Ranking ranking = read_ranking(config);
  file.set_size("expert_gating_func", ranking.softmax ? kSoftmaxGating : kSigmoidGating);
  file.set_size("expert_group_count", ranking.groups);
  file.set_size("expert_group_used_count", ranking.kept_groups);
  file.set_size("expert_shared_count", config.size("n_shared_experts", 0));
  file.metadata.set_number(file.key("expert_weights_norm"), GgufType::Bool,
                           config.flag("norm_topk_prob"));
  file.metadata.set_number(file.key("expert_weights_scale"), GgufType::F32,
                           config.number("routed_scaling_factor", 1));
}

}  // namespace lanner::models
