#include "models/files/layout.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "models/family.h"
#include "models/files/input_order.h"
#include "models/files/standard_config.h"
#include "models/rope.h"
#include "quant/views.h"

namespace lanner {
namespace {

bool is_query_or_key(std::string_view name) {
  return name.find(".q_proj.") != name.npos || name.find(".k_proj.") != name.npos;
}

void stack_separate_experts(Tensors& tensors, const std::string& prefix, int experts) {
  for (const char* role : {"gate_proj", "up_proj", "down_proj"}) {
    if (!tensors.contains(str("{}0.{}.weight", prefix, role))) continue;
    std::vector<Weight> parts;
    bool is_mixed = false;
    for (int expert = 0; expert < experts; ++expert) {
      const std::string name = str("{}{}.{}.weight", prefix, expert, role);
      auto part = take(tensors, name);
      if (!part) fail("the tensor {} is missing", name);
      if (expert > 0 && part->rows != parts[0].rows) {
        fail("{} has {} rows, but expert 0 has {}", part->name, part->rows, parts[0].rows);
      }
      if (expert > 0 && !same_order(part->order, parts[0].order)) {
        fail(
            "{} orders its inputs (desc_act, or actorder) unlike expert 0, and lanner needs one "
            "order for a layer's experts",
            part->name);
      }
      is_mixed |= expert > 0 && part->encoding() != parts[0].encoding();
      parts.push_back(std::move(*part));
    }
    const std::string name = str("{}{}.weight", prefix, role);
    if (is_mixed)
      log_warning(str("the experts of {} differ in format, so they are held as f32", name));
    tensors[name] = concat_rows(name, std::move(parts));
  }
}

// Each expert has its gate's rows, then up's.
void split_fused_experts(Tensors& tensors, const std::string& prefix, int experts) {
  if (auto down = take(tensors, prefix + "down_proj")) tensors[prefix + "down_proj.weight"] = *down;
  auto both = take(tensors, prefix + "gate_up_proj");
  if (!both) both = take(tensors, prefix + "gate_up_proj.weight");
  if (!both) return;
  if (both->rows % (2 * experts) != 0) {
    fail("{} has {} rows, which do not fit {} experts", both->name, both->rows, experts);
  }
  const int64_t width = both->rows / (2 * experts);
  for (const int half : {0, 1}) {
    const std::string_view part = half == 0 ? "gate" : "up";
    const auto source_row = [=](int64_t row) {
      return (row / width * 2 + half) * width + row % width;
    };
    tensors[str("{}{}_proj.weight", prefix, part)] =
        labelled(gather_rows(*both, both->rows / 2, source_row), part);
  }
}

void standardize_experts(Tensors& tensors, const Config& config) {
  const int experts = config.size("num_experts", 0);
  if (experts == 0) return;
  constexpr std::string_view kModule = ".experts.";
  std::set<std::string> prefixes;
  for (const auto& [name, weight] : tensors) {
    const size_t at = name.find(kModule);
    if (at != name.npos) prefixes.insert(name.substr(0, at + kModule.size()));
  }
  for (const std::string& prefix : prefixes) {
    stack_separate_experts(tensors, prefix, experts);
    split_fused_experts(tensors, prefix, experts);
  }
}

// Of the layers that predict further tokens, keeps the first if it is whole, less its copies of the
// model's embedding and output head.
void trim_predictors(Tensors& tensors, const Config& config) {
  const std::string first = predictor_prefix(config);
  const bool is_there = tensors.contains(first + "eh_proj.weight");
  const bool is_whole = is_there && (tensors.contains(first + "shared_head.norm.weight") ||
                                     tensors.contains(first + "shared_head.hc_norm.weight"));
  const int predictors = std::max({config.size("mtp_num_hidden_layers", 0),
                                   config.size("num_nextn_predict_layers", 0), int{is_there}});
  const int layers = config.size("num_hidden_layers");
  std::erase_if(tensors, [&](const auto& entry) {
    const std::string& name = entry.first;
    const int past_last = layer_of(name).value_or(0) - layers;
    if (past_last < 0 || past_last >= predictors) return false;
    if (!name.starts_with("layers.") && !name.starts_with("blk.")) return false;
    return !is_whole || past_last > 0 || name.find(".embed_tokens.") != name.npos ||
           name.find(".shared_head.head.") != name.npos || name.find(".nextn.") != name.npos;
  });
}

void add_longrope_factors(Tensors& tensors, const Config& config) {
  const Config rope = config.section("rope_parameters").section(kFullLayer);
  if (rope.string("rope_type", "") != "longrope") return;
  for (const auto& [key, tensor] : {std::pair{"long_factor", models::kLongFactors},
                                    std::pair{"short_factor", models::kShortFactors}}) {
    const std::vector<double> listed = rope.numbers(key);
    if (listed.empty()) rope.reject(key, "is missing, and longrope needs it");
    tensors[tensor] =
        owned_weight(key, std::ssize(listed), std::vector<float>(listed.begin(), listed.end()));
  }
}

}  // namespace

std::string predictor_prefix(const Config& config) {
  return str("layers.{}.", config.size("num_hidden_layers"));
}

Tensors from_safetensors_layout(Tensors stored, const Config& config, const EditTensors& edit) {
  if (const auto arrange = family_of(config).from_safetensors) arrange(stored, config);
  trim_predictors(stored, config);
  if (edit) edit(stored, config);
  fold_mlp_orders(stored);
  standardize_experts(stored, config);
  add_longrope_factors(stored, config);
  return stored;
}

Tensors from_gguf_layout(const Tensors& stored, const Config& config) {
  const GgufSpelling& gguf = family_of(config).gguf;
  Tensors tensors;
  for (const auto& [gguf_name, weight] : stored) {
    const std::string name = gguf.standard_name(gguf_name).value_or(gguf_name);
    if (name == gguf_name && name.ends_with(".scale") &&
        stored.contains(name.substr(0, name.rfind('.')) + ".weight")) {
      fail("tensor {} scales a matrix that is neither NVFP4 nor FP8, which lanner cannot do", name);
    }
    tensors[name] = gguf.interleaves_rope && is_query_or_key(name)
                        ? swap_output_axes(weight, config.size("head_dim") / 2, 2, 1)
                        : weight;
  }
  trim_predictors(tensors, config);
  if (gguf.arrange) gguf.arrange(tensors, config);
  standardize_experts(tensors, config);
  return tensors;
}

Tensors in_gguf_row_order(Tensors standard, const Config& config) {
  if (!family_of(config).gguf.interleaves_rope) return standard;
  for (auto& [name, weight] : standard) {
    if (is_query_or_key(name)) weight = swap_output_axes(weight, 2, config.size("head_dim") / 2, 1);
  }
  return standard;
}

void rename_tensors(Tensors& tensors,
                    std::initializer_list<std::pair<std::string_view, std::string_view>> changes) {
  for (auto& [stored_name, weight] : std::exchange(tensors, {})) {
    std::string name = stored_name;
    for (const auto& [from, to] : changes) {
      if (const size_t at = name.find(from); at != name.npos) name.replace(at, from.size(), to);
    }
    if (!tensors.emplace(name, std::move(weight)).second) {
      fail("{} appears twice, under two names", name);
    }
  }
}

void split_rows(const Checkpoint& checkpoint, Tensors& tensors, const std::string& prefix,
                std::string_view fused,
                std::initializer_list<std::pair<std::string_view, int64_t>> parts) {
  int64_t rows = 0;
  for (const auto& part : parts) rows += part.second;
  const std::string name = str("{}{}.weight", prefix, fused);
  const Weight whole = checkpoint.matrix(name, rows, checkpoint.config().size("hidden_size"));
  tensors.erase(name);
  int64_t first = 0;
  for (const auto& [part, count] : parts) {
    tensors[str("{}{}.weight", prefix, part)] = labelled(slice_rows(whole, first, count), part);
    first += count;
  }
}

Weight rows_of_each_head(const Weight& fused, int64_t heads, int64_t first, int64_t count) {
  const int64_t stride = fused.rows / heads;
  return gather_rows(fused, heads * count,
                     [=](int64_t row) { return row / count * stride + first + row % count; });
}

Weight labelled(Weight weight, std::string_view part) {
  weight.name += str(" ({})", part);
  return weight;
}

Weight plus_one(const Weight& stored) {
  return map_values(stored, [](float value) { return 1 + value; });
}

}  // namespace lanner
