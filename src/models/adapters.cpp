#include "models/adapters.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/option_name.h"
#include "models/family.h"
#include "models/files/layout.h"
#include "program/prune.h"
#include "quant/views.h"
#include "quant/weight_change.h"

namespace lanner {
namespace {

[[noreturn]] void refuse_foreign(const AdapterFile& file, const std::string& why) {
  fail("the adapter {} was made for another model{}: {}", file.source,
       file.base_model.empty() ? "" : str(" ({:.200})", file.base_model), why);
}

void to_standard_layout(AdapterFile& file, const Config& config) {
  const Family& family = family_of(config);
  const bool is_gguf = !file.architecture.empty();
  if (is_gguf && file.architecture != family.gguf.architecture) {
    refuse_foreign(file, str("its architecture is {:.100}, not {}", file.architecture,
                             family.gguf.architecture));
  }
  try {
    if (is_gguf) {
      file.tensors = from_gguf_layout(file.tensors, config);
    } else if (family.from_safetensors) {
      family.from_safetensors(file.tensors, config);
    }
  } catch (const Error& error) {
    refuse_foreign(file, error.what());
  }
}

// Shapes alone would let an adapter of a shallower model pass.
void check_no_layer_is_skipped(const AdapterFile& file, const Tensors& tensors, int layers) {
  const auto in_any_layer = [](const std::string& name) {
    return name.substr(name.find('.', name.find('.') + 1));
  };
  std::set<std::string> changed;
  for (const auto& [name, weight] : file.tensors) {
    if (layer_of(name)) changed.insert(in_any_layer(name));
  }
  for (const auto& [name, weight] : tensors) {
    if (layer_of(name).value_or(layers) >= layers || file.tensors.contains(name)) continue;
    if (changed.contains(in_any_layer(name))) refuse_foreign(file, "it has nothing for " + name);
  }
}

// Training new tokens changes whole rows, and no quantization comes near that.
void check_saved_head(const AdapterFile& file, const Weight& head) {
  const Weight& saved = *file.saved_head;
  if (saved.rows != head.rows || saved.cols != head.cols) {
    refuse_foreign(file, str("its lm_head has shape [{}, {}], not [{}, {}]", saved.rows, saved.cols,
                             head.rows, head.cols));
  }
  std::vector<float> theirs(head.cols), ours(head.cols);
  for (int64_t row = 0; row < head.rows; ++row) {
    saved.decode_rows(row, theirs);
    head.decode_rows(row, ours);
    float squares = 0, errors = 0;
    for (size_t i = 0; i < ours.size(); ++i) {
      squares += theirs[i] * theirs[i];
      errors += (theirs[i] - ours[i]) * (theirs[i] - ours[i]);
    }
    if (errors <= squares / 4 + 1e-9F) continue;
    refuse_foreign(file, str("its copy of lm_head differs from the model's at token {}", row));
  }
}

}  // namespace

AdapterFitter::AdapterFitter(std::span<const std::filesystem::path> paths) {
  for (const auto& path : paths) {
    files_.push_back(read_adapter(path, static_cast<int>(files_.size())));
  }
}

void AdapterFitter::attach(Tensors& tensors, const Config& config) {
  constexpr std::string_view kHead = "lm_head.weight";
  // A tied head is the table of embeddings, whose lookups ignore its changes.
  const auto find = [&](std::string_view name) {
    if (name != kHead || tensors.contains(kHead)) return tensors.find(name);
    return tensors.find(family_of(config).gguf.standard_name("token_embd.weight").value_or(""));
  };
  for (AdapterFile& file : files_) {
    to_standard_layout(file, config);
    for (const auto& [name, changed] : file.tensors) {
      const auto found = find(name);
      if (found == tensors.end()) refuse_foreign(file, "this one has no " + changed.name);
      Weight& matrix = found->second;
      if (changed.rows != matrix.rows || changed.cols != matrix.cols) {
        refuse_foreign(file, str("its {} has shape [{}, {}], not [{}, {}]", changed.name,
                                 changed.rows, changed.cols, matrix.rows, matrix.cols));
      }
      matrix.changes.insert(matrix.changes.end(), changed.changes.begin(), changed.changes.end());
      if (name == kHead && file.saved_head) check_saved_head(file, matrix);
    }
    if (file.saved_head && !file.tensors.contains(kHead)) {
      fail("{}: lm_head.lora_A.weight is missing", file.source);
    }
    if (file.skips_no_layer) {
      check_no_layer_is_skipped(file, tensors, config.size("num_hidden_layers"));
    }
  }
}

void AdapterFitter::take_up(Program& program, bool has_tower) const {
  std::vector<std::set<std::string>> taken(files_.size());
  const auto add = [&](const Weight& weight) {
    program.weights.push_back(weight);
    return static_cast<WeightId>(program.weights.size() - 1);
  };
  for (Op& op : program.ops) {
    auto* linear = std::get_if<Linear>(&op);
    if (!linear) continue;
    Projection& projection = linear->parts[0];
    const WeightChanges changes = program.weights[projection.weight].changes;
    for (const auto& change : changes) {
      projection.low_ranks.push_back(
          {change->adapter, add(*change->down), add(transpose(change->up))});
      taken[change->adapter].insert(change->modules.begin(), change->modules.end());
    }
  }
  for (Weight& weight : program.weights) weight.changes.clear();

  for (size_t i = 0; i < files_.size(); ++i) {
    const AdapterFile& file = files_[i];
    if (has_tower && !file.tower_module.empty()) {
      fail("the adapter {} changes the vision tower ({}), which lanner cannot do; use {} for text",
           file.source, file.tower_module, option_name("no_vision"));
    }
    for (const auto& [name, changed] : file.tensors) {
      if (!changed.changes.empty() && taken[i].contains(changed.changes[0]->modules[0])) continue;
      fail("the adapter {} changes {}, which lanner cannot do; merge it into its model instead",
           file.source, changed.name);
    }
  }
}

Program without_adapters(Program program) {
  bool had_any = false;
  for (Op& op : program.ops) {
    auto* linear = std::get_if<Linear>(&op);
    if (!linear) continue;
    had_any |= linear->has_adapters();
    for (Projection& part : linear->parts) part.low_ranks.clear();
  }
  if (had_any) prune(program);
  return program;
}

}  // namespace lanner
