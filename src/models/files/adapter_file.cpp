#include "models/files/adapter_file.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <cmath>
#include <memory>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/gguf_file.h"
#include "checkpoint/model_files.h"
#include "checkpoint/safetensors.h"
#include "quant/views.h"
#include "quant/weight_change.h"

namespace lanner {
namespace {

constexpr size_t kMaxModuleNameBytes = 512;
constexpr std::string_view kMergeAdvice = "merge the adapter into its model with peft instead";

struct LowRankPair {
  std::optional<Weight> down, up;
};

// By module. `endings` are those of a module's two tensors, and no other tensor is allowed.
std::map<std::string, LowRankPair> pair_up(const Tensors& tensors, const std::string& source,
                                           std::pair<std::string_view, std::string_view> endings) {
  std::map<std::string, LowRankPair> pairs;
  for (const auto& [name, weight] : tensors) {
    const bool is_down = name.ends_with(endings.first);
    const char* what = nullptr;
    if (name.find("lora_embedding_") != name.npos || name.starts_with("token_embd.")) {
      what = "changes the embeddings";
    } else if (name.find(".experts.") != name.npos || name.find("_exps.") != name.npos) {
      what = "changes routed experts";
    } else if ((!is_down && !name.ends_with(endings.second)) || name.size() > kMaxModuleNameBytes) {
      what = "is not half of a low rank";
    }
    if (what) {
      fail("{}: {:.200} {}, which lanner cannot apply; {}", source, name, what, kMergeAdvice);
    }
    LowRankPair& pair = pairs[name.substr(0, name.size() - endings.first.size())];
    (is_down ? pair.down : pair.up) = weight;
  }
  if (pairs.empty()) fail("{} has no tensors", source);
  for (const auto& [module, pair] : pairs) {
    if (pair.down && pair.up) continue;
    fail("{}: {}{} is missing", source, module, pair.down ? endings.second : endings.first);
  }
  return pairs;
}

// A Weight folds any shape into rows, so a convolution's low rank would pass for a matrix's.
void expect_matrix(const std::string& source, std::string_view name,
                   std::span<const int64_t> shape) {
  if (shape.size() <= 2) return;
  fail("{}: {:.200} has {} dimensions, and lanner adapts only matrices; {}", source, name,
       shape.size(), kMergeAdvice);
}

Weight changed_zeros(const std::string& source, const std::string& module, const LowRankPair& pair,
                     int index, double scale) {
  const Weight &down = *pair.down, &up = *pair.up;
  if (down.rows != up.cols) {
    fail("{}: the halves of {} have ranks {} and {}", source, module, down.rows, up.cols);
  }
  if (down.rows > kMaxAdapterRank) {
    fail("{}: {} has rank {}; the limit is {}", source, module, down.rows, kMaxAdapterRank);
  }
  if (!std::isfinite(static_cast<float>(scale)))
    fail("{}: the scale of {} is not finite", source, module);
  const auto is_finite = [](float x) { return std::isfinite(x); };
  if (!std::ranges::all_of(down.floats(), is_finite) ||
      !std::ranges::all_of(up.floats(), is_finite)) {
    fail("{}: {} has weights that are not finite", source, module);
  }
  WeightChange change{
      .adapter = index,
      .down = std::make_shared<const Weight>(
          is_quantized(down.format) ? map_values(down, std::identity{}) : down),
      .up = map_values(up, [factor = static_cast<float>(scale)](float x) { return x * factor; }),
      .modules = {module}};
  return {.name = module,
          .rows = up.rows,
          .cols = down.cols,
          .read = [](int64_t, std::span<std::byte> out) { std::ranges::fill(out, std::byte{}); },
          .changes = {std::make_shared<const WeightChange>(std::move(change))}};
}

AdapterFile read_gguf_adapter(const ModelFiles& files, int index) {
  const GgufMetadata& keys = *files.gguf();
  const std::string source = files.path().string();
  if (keys.string("general.type") != "adapter") fail("{} is a GGUF, but of no adapter", source);
  if (keys.string("adapter.type") != "lora") fail("{}: adapter.type is not lora", source);
  if (constexpr auto kKey = "adapter.alora.invocation_tokens"; keys.has(kKey)) {
    fail("{} has {}, which lanner does not implement", source, kKey);
  }
  constexpr std::string_view kHub = "https://huggingface.co/";
  const std::string_view url = keys.string("general.base_model.0.repo_url").value_or("");
  AdapterFile file{.source = source,
                   .base_model = std::string(url.starts_with(kHub) ? url.substr(kHub.size()) : ""),
                   .architecture = std::string(keys.string("general.architecture").value_or(""))};
  if (file.architecture.empty()) fail("{}: general.architecture is missing", source);
  const double alpha = keys.number("adapter.lora.alpha").value_or(0);
  const auto pairs = pair_up(files.gguf_file()->tensors(), source, {".lora_a", ".lora_b"});
  for (const GgufTensorEntry& entry : files.gguf_file()->header.tensors) {
    expect_matrix(source, entry.name, entry.shape);
  }
  for (const auto& [name, pair] : pairs) {
    const double scale = alpha == 0 ? 1 : alpha / static_cast<double>(pair.down->rows);
    file.tensors[name] = changed_zeros(source, name, pair, index, scale);
  }
  return file;
}

// lora_alpha, or the first entry of alpha_pattern that matches the end of a module's name.
class Alphas {
 public:
  explicit Alphas(const Config& config)
      : usual_(config.number("lora_alpha", 8)), patterns_(config.section("alpha_pattern")) {
    for (const auto& [key, value] : patterns_.json().items()) {
      // The limit stops a pattern that takes exponential time.
      const std::string whole = str("(*LIMIT_MATCH=100000)(?:.*\\.)?(?:{})", key);
      int error = 0;
      PCRE2_SIZE offset = 0;
      Code code(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(whole.data()), whole.size(),
                              PCRE2_ANCHORED | PCRE2_ENDANCHORED, &error, &offset, nullptr),
                pcre2_code_free);
      if (!code || key.size() > kMaxModuleNameBytes) {
        patterns_.reject(key, "is not a regular expression that lanner can read");
      }
      entries_.push_back({key, std::move(code)});
    }
  }

  double of(const std::string& module) const {
    const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(
        pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    for (const auto& [key, code] : entries_) {
      const int result = pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(module.data()),
                                     module.size(), 0, 0, data.get(), nullptr);
      if (result >= 0) return patterns_.number(key);
      if (result != PCRE2_ERROR_NOMATCH) patterns_.reject(key, "takes too long to match");
    }
    return usual_;
  }

 private:
  using Code = std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)>;
  struct Entry {
    std::string key;
    Code code;
  };

  double usual_;
  Config patterns_;
  std::vector<Entry> entries_;
};

bool is_switched_on(const Json& value) {
  return value.is_boolean() ? value.get<bool>() : !value.empty();
}

bool targets_every_layer(const Config& config) {
  const auto is_set = [&](const char* key) {
    return is_switched_on(config.json().value(key, Json()));
  };
  if (!config.has("target_modules") || !config.json()["target_modules"].is_array()) return false;
  return !is_set("layers_to_transform") && !is_set("exclude_modules") &&
         std::ranges::none_of(config.strings("target_modules"), [](const std::string& name) {
           return name.find_first_of("0123456789") != name.npos;
         });
}

AdapterFile read_peft_adapter(const ModelFiles& files, int index) {
  const std::string source = files.path().string();
  if (!files.read(kAdapterConfigFile)) {
    fail("{} is missing, so this is not an adapter's folder", files.name_of(kAdapterConfigFile));
  }
  const Config config = files.read_json(kAdapterConfigFile);
  check_adapter_config(config);
  if (!std::filesystem::exists(files.path() / kAdapterWeightsFile)) {
    fail("{} has no {}{}", source, kAdapterWeightsFile,
         std::filesystem::exists(files.path() / "adapter_model.bin")
             ? "; lanner cannot read PyTorch's .bin files, so convert it"
             : "");
  }
  Tensors stored;
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const auto& [name, tensor] : read_safetensors_file(files.path() / kAdapterWeightsFile)) {
    constexpr std::string_view kPrefix = "base_model.model.";
    const auto format = tensor.float_format();
    if (!format) fail("{} is stored as {:.20}", tensor.region.description(), tensor.dtype);
    stored[name.substr(name.starts_with(kPrefix) ? kPrefix.size() : 0)] =
        tensor.region.as_weight(*format);
    shapes[name] = tensor.shape;
  }
  // Beside a head's low rank, peft saves a copy of the head itself.
  const std::optional<Weight> head = take(stored, "lm_head.base_layer.weight");

  AdapterFile file{.source = source,
                   .base_model = config.string("base_model_name_or_path", ""),
                   .saved_head = head,
                   .skips_no_layer = targets_every_layer(config)};
  const auto pairs = pair_up(stored, source, {".lora_A.weight", ".lora_B.weight"});
  const bool multimodal =
      std::ranges::any_of(pairs, [](const auto& entry) { return names_a_text_model(entry.first); });
  const Alphas alphas(config);
  const bool has_one_rank = config.section("rank_pattern").json().empty();
  for (const auto& [module, pair] : pairs) {
    const std::string matrix = module + ".weight";
    const auto name = name_in_part(matrix, multimodal, ModelPart::Text);
    if (!name) {
      // Training on text leaves a tower's low ranks at zero, and lanner hears no audio.
      const auto is_zero = [](float x) { return x == 0; };
      if (module.find("audio") == module.npos && !std::ranges::all_of(pair.up->floats(), is_zero)) {
        file.tower_module = module;
      }
      continue;
    }
    for (const Weight* half : {&*pair.down, &*pair.up}) {
      expect_matrix(source, half->name, shapes.at(half->name));
    }
    const auto rank = static_cast<double>(pair.down->rows);
    if (has_one_rank && pair.down->rows != config.size("r", 8)) {
      config.reject("r", str("is {}, but {} has rank {}", config.size("r", 8), module, rank));
    }
    const double scale = alphas.of(module) / (config.flag("use_rslora") ? std::sqrt(rank) : rank);
    if (!file.tensors.emplace(*name, changed_zeros(source, module, pair, index, scale)).second) {
      fail("{}: {} appears twice, under different prefixes", source, module);
    }
  }
  return file;
}

}  // namespace

void check_adapter_config(const Config& config) {
  const auto refuse = [&](std::string_view key, std::string_view what) {
    config.reject(key, str("is {:.40}, which lanner does not implement; {}", what, kMergeAdvice));
  };
  if (const std::string type = config.string("peft_type"); type != "LORA")
    refuse("peft_type", type);
  constexpr std::string_view kOthers[] = {"modules_to_save",   "trainable_token_indices",
                                          "layer_replication", "alora_invocation_tokens",
                                          "target_parameters", "lora_bias"};
  // These two patterns are how peft names its variants, also those that are still to come.
  for (const auto& [key, value] : config.json().items()) {
    const bool is_variant =
        (key.starts_with("use_") && key != "use_rslora") ||
        (key.ends_with("_config") && key != "eva_config" && key != "runtime_config");
    if ((is_variant || std::ranges::count(kOthers, key) > 0) && is_switched_on(value)) {
      refuse(key, "set");
    }
  }
  // The others take their first values out of the model's weights.
  constexpr std::string_view kHarmless[] = {"gaussian", "eva", "orthogonal", "mica", "nora"};
  const Json start = config.json().value("init_lora_weights", Json());
  if (start.is_string() && std::ranges::count(kHarmless, start.get<std::string>()) == 0) {
    refuse("init_lora_weights", start.get<std::string>());
  }
}

AdapterFile read_adapter(const std::filesystem::path& path, int index) {
  if (path.filename() == kAdapterWeightsFile || path.filename() == kAdapterConfigFile) {
    fail("{} is part of an adapter; give its folder", path.string());
  }
  const ModelFiles files(path);
  return files.gguf() ? read_gguf_adapter(files, index) : read_peft_adapter(files, index);
}

}  // namespace lanner
