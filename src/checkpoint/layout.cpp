#include "checkpoint/layout.h"

#include <algorithm>
#include <cmath>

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

// Columns that are ordered [a, b, inner] become [b, a, inner]. The weight is unquantized.
Weight swap_input_axes(const Weight& weight, int64_t a, int64_t b, int64_t inner) {
  if (is_quantized(weight.format) || weight.cols != a * b * inner) {
    fail("{} has {} inputs, which do not fit the config's heads", weight.name, weight.cols);
  }
  Weight swapped = weight;
  swapped.stored = {};
  swapped.read = [=](int64_t first, std::span<std::byte> out) {
    weight.read(first, out);
    const int64_t run = bytes_for(weight.format, inner);
    std::vector<std::byte> row(weight.row_bytes());
    for (; !out.empty(); out = out.subspan(row.size())) {
      std::ranges::copy(out.first(row.size()), row.begin());
      for (int64_t at = 0; at < a * b; ++at) {
        std::copy_n(&row[(at % a * b + at / a) * run], run, &out[at * run]);
      }
    }
  };
  return swapped;
}

// Qwen3.5's value heads take GGUF's order, since a quantized out_proj could not be put back.
void standardize_delta_net(Tensors& tensors, const std::string& prefix, const Config& config) {
  const int64_t key_heads = config.size("linear_num_key_heads");
  const int64_t heads = config.size("linear_num_value_heads"), group = heads / key_heads;
  const int64_t size = config.size("linear_value_head_dim");
  const int64_t first_value = 2 * key_heads * config.size("linear_key_head_dim");
  if (heads % key_heads != 0) {
    fail("linear_num_value_heads is {}, which is no multiple of linear_num_key_heads, {}", heads,
         key_heads);
  }
  if (const auto logs = take(tensors, prefix + "A_log")) {
    tensors[prefix + "A"] = map_values(*logs, [](float log) { return -std::exp(log); });
  }
  if (group == 1) return;
  const auto change = [&](const char* name, const auto& view) {
    if (const auto found = tensors.find(prefix + name); found != tensors.end()) {
      found->second = view(found->second);
    }
  };
  for (const char* name : {"A", "dt_bias", "in_proj_a.weight", "in_proj_b.weight"}) {
    change(name, [&](const Weight& w) { return swap_output_axes(w, key_heads, group, 1); });
  }
  const auto swap_heads = [&](const Weight& w) {
    return swap_output_axes(w, key_heads, group, size);
  };
  change("in_proj_z.weight", swap_heads);
  for (const char* name : {"in_proj_qkv.weight", "conv1d.weight"}) {
    change(name, [&](const Weight& w) {
      return concat_rows(w.name, {slice_rows(w, 0, first_value),
                                  swap_heads(slice_rows(w, first_value, w.rows - first_value))});
    });
  }
  change("out_proj.weight",
         [&](const Weight& w) { return swap_input_axes(w, key_heads, group, size); });
}

// Older files call a norm's weight and bias gamma and beta. BERT's head is RoBERTa's in two places.
Tensors with_encoder_names(const Tensors& stored) {
  using Change = std::pair<std::string_view, std::string_view>;
  std::vector<Change> starts = {{"bert.", ""}, {"roberta.", ""}, {"encoder.", ""}};
  if (stored.contains("classifier.weight")) {
    starts.insert(starts.end(),
                  {{"classifier.", "classifier.out_proj."}, {"pooler.", "classifier."}});
  }
  Tensors tensors;
  for (const auto& [stored_name, weight] : stored) {
    std::string name = stored_name;
    for (const auto& [from, to] : starts) {
      if (name.starts_with(from)) name.replace(0, from.size(), to);
    }
    for (const auto& [from, to] : {Change{".gamma", ".weight"}, Change{".beta", ".bias"}}) {
      if (name.ends_with(from)) name.replace(name.size() - from.size(), from.size(), to);
    }
    if (!tensors.emplace(name, weight).second) fail("{} appears twice, under two names", name);
  }
  return tensors;
}

}  // namespace

Tensors from_safetensors_layout(Tensors stored, const Config& config) {
  const FamilyDialect& dialect = dialect_of(config);
  if (dialect.is_encoder) return with_encoder_names(stored);
  for (auto& [name, weight] : stored) {
    const auto contains = [&](std::string_view part) { return name.find(part) != name.npos; };
    if (dialect.gains_lack_one && name.ends_with("norm.weight") && !contains(".linear_attn.")) {
      weight = map_values(weight, [](float w) { return 1 + w; });
    } else if (dialect.model_type == "gpt2" && contains(".c_") && name.ends_with(".weight")) {
      weight = renamed(transpose(weight), "transposed");
    } else if (dialect.model_type == "bloom" && contains(".query_key_value.")) {
      weight =
          swap_output_axes(weight, config.size("num_attention_heads"), 3, config.size("head_dim"));
    }
  }
  if (dialect.is_recurrent) {
    std::erase_if(stored, [](const auto& entry) { return entry.first.starts_with("mtp."); });
    for (int layer = 0; layer < config.size("num_hidden_layers"); ++layer) {
      standardize_delta_net(stored, str("layers.{}.linear_attn.", layer), config);
    }
  }
  standardize_experts(stored, config);
  return stored;
}

Tensors from_gguf_layout(const Tensors& stored, const Config& config) {
  const FamilyDialect& dialect = dialect_of(config);
  Tensors tensors;
  for (const auto& [gguf_name, weight] : stored) {
    const int past_last = layer_of(gguf_name).value_or(0) - config.size("num_hidden_layers");
    if (past_last >= 0 && past_last < config.size("mtp_num_hidden_layers", 0)) continue;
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
