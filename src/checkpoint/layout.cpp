#include "checkpoint/layout.h"

#include "base/error.h"
#include "checkpoint/dialect.h"
#include "quant/views.h"

namespace lanner {
namespace {

std::optional<Weight> take(Tensors& tensors, const std::string& name) {
  auto node = tensors.extract(name);
  return node ? std::optional(std::move(node.mapped())) : std::nullopt;
}

Weight renamed(Weight weight, std::string_view part) {
  weight.name += str(" ({})", part);
  return weight;
}

// Outputs that are ordered [outer, a, b, inner] become [outer, b, a, inner]. A bias has its outputs
// along its one row.
Weight swap_output_axes(const Weight& weight, int64_t a, int64_t b, int64_t inner) {
  const bool is_bias = weight.rows == 1;
  const Weight by_output = is_bias ? reshape(weight, 1) : weight;
  const int64_t period = a * b * inner;
  if (period == 0 || by_output.rows % period != 0) {
    fail("{} has {} outputs, which do not fit the config's heads", weight.name, by_output.rows);
  }
  const Weight swapped = gather_rows(by_output, by_output.rows, [=](int64_t row) {
    const int64_t at = row % period / inner;
    return row / period * period + (at % a * b + at / a) * inner + row % inner;
  });
  return is_bias ? reshape(swapped, weight.cols) : swapped;
}

bool is_query_or_key(std::string_view name) {
  return name.find(".q_proj.") != name.npos || name.find(".k_proj.") != name.npos;
}

// gpt-oss: even outputs are the gate's and odd ones are up's; unquantized matrices are transposed.
void standardize_gpt_oss_experts(Tensors& tensors, const std::string& prefix, int experts) {
  const auto as_stored_by_others = [&](const Weight& weight) {
    return is_quantized(weight.format) ? weight : transpose(weight, experts);
  };
  const auto every_other = [](const Weight& weight, int first) {
    return renamed(slice_cols(reshape(weight, 2 * weight.cols), first * weight.cols, weight.cols),
                   first == 0 ? "gate" : "up");
  };
  const auto both = take(tensors, prefix + "gate_up_proj");
  const auto both_biases = take(tensors, prefix + "gate_up_proj_bias");
  for (const int first : {0, 1}) {
    const std::string name = prefix + (first == 0 ? "gate_proj" : "up_proj");
    if (both) tensors[name + ".weight"] = every_other(as_stored_by_others(*both), first);
    if (both_biases) {
      tensors[name + ".bias"] =
          reshape(every_other(reshape(*both_biases, 1), first), both_biases->cols / 2);
    }
  }
  if (const auto down = take(tensors, prefix + "down_proj")) {
    tensors[prefix + "down_proj.weight"] = as_stored_by_others(*down);
  }
  if (auto bias = take(tensors, prefix + "down_proj_bias"))
    tensors[prefix + "down_proj.bias"] = *bias;
}

void stack_separate_experts(Tensors& tensors, const std::string& prefix, int experts) {
  for (const char* role : {"gate_proj", "up_proj", "down_proj"}) {
    if (!tensors.contains(str("{}0.{}.weight", prefix, role))) continue;
    std::vector<Weight> parts;
    for (int expert = 0; expert < experts; ++expert) {
      const std::string name = str("{}{}.{}.weight", prefix, expert, role);
      auto part = take(tensors, name);
      if (!part) fail("the tensor {} is missing", name);
      if (expert > 0 && part->rows != parts[0].rows) {
        fail("{} has {} rows, but expert 0 has {}", part->name, part->rows, parts[0].rows);
      }
      parts.push_back(std::move(*part));
    }
    const std::string name = str("{}{}.weight", prefix, role);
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
        renamed(gather_rows(*both, both->rows / 2, source_row), part);
  }
}

void standardize_experts(Tensors& tensors, const Config& config) {
  const int experts = config.size("num_experts", 0);
  if (experts == 0) return;
  const std::string family = config.string("model_type");
  for (int layer = 0; layer < config.size("num_hidden_layers"); ++layer) {
    const std::string prefix = str("layers.{}.{}experts.", layer, family == "gemma4" ? "" : "mlp.");
    if (family == "gpt_oss") standardize_gpt_oss_experts(tensors, prefix, experts);
    stack_separate_experts(tensors, prefix, experts);
    split_fused_experts(tensors, prefix, experts);
  }
}

}  // namespace

Tensors from_safetensors_layout(Tensors stored, const Config& config) {
  const FamilyDialect& dialect = dialect_of(config);
  for (auto& [name, weight] : stored) {
    const auto contains = [&](std::string_view part) { return name.find(part) != name.npos; };
    if (dialect.gains_lack_one && name.ends_with("norm.weight")) {
      weight = map_values(weight, [](float w) { return 1 + w; });
    } else if (dialect.model_type == "gpt2" && contains(".c_") && name.ends_with(".weight")) {
      weight = renamed(transpose(weight), "transposed");
    } else if (dialect.model_type == "bloom" && contains(".query_key_value.")) {
      weight =
          swap_output_axes(weight, config.size("num_attention_heads"), 3, config.size("head_dim"));
    }
  }
  standardize_experts(stored, config);
  return stored;
}

Tensors from_gguf_layout(const Tensors& stored, const Config& config) {
  const FamilyDialect& dialect = dialect_of(config);
  Tensors tensors;
  for (const auto& [gguf_name, weight] : stored) {
    const std::string name = dialect.standard_name(gguf_name).value_or(gguf_name);
    tensors[name] = dialect.gguf_interleaves_rope && is_query_or_key(name)
                        ? swap_output_axes(weight, config.size("head_dim") / 2, 2, 1)
                        : weight;
  }
  standardize_experts(tensors, config);
  return tensors;
}

Tensors in_gguf_row_order(Tensors standard, const Config& config) {
  if (!dialect_of(config).gguf_interleaves_rope) return standard;
  for (auto& [name, weight] : standard) {
    if (is_query_or_key(name)) weight = swap_output_axes(weight, 2, config.size("head_dim") / 2, 1);
  }
  return standard;
}

}  // namespace lanner
