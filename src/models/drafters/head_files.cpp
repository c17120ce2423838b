// Tells the kinds of draft head apart, and opens each as a checkpoint of the family that its layers
// are like.

#include <algorithm>
#include <deque>

#include "base/ascii.h"
#include "base/error.h"
#include "base/json.h"
#include "checkpoint/gguf_file.h"
#include "checkpoint/safetensors.h"
#include "models/drafters/head_network.h"
#include "models/files/gguf_config.h"
#include "models/files/layout.h"
#include "models/files/open_checkpoint.h"
#include "models/files/standard_config.h"
#include "models/quantize/quantize.h"

namespace lanner {
namespace {

struct HeadKind {
  std::string_view architecture;  // of its GGUF
  std::string_view like;          // a family's name, which is also that family's architecture
  Model (*build)(models::HeadNetwork);
};

constexpr HeadKind kEagle3Kind{"eagle3", "llama", models::eagle3_head};
constexpr HeadKind kDFlashKind{"dflash", "qwen3", models::dflash_head};
constexpr HeadKind kAssistantKind{"gemma4-assistant", "gemma4", models::gemma4_assistant_head};

// A GGUF key, less its prefix, and the config key of the same meaning.
constexpr std::pair<std::string_view, std::string_view> kHeadSizes[] = {
    {"target_hidden_size", "target_hidden_size"}, {"block_size", "block_size"},
    {"conv_kernel_size", "conv_kernel_size"},     {"conv_group_size", "conv_group_size"},
    {"selector_rank", "selector_rank"},           {"selector_top_k", "selector_top_k"}};

const HeadKind* kind_of(const Config& written) {
  const std::string type = written.string("model_type", "");
  if (type.starts_with("gemma4") && type.ends_with("_assistant")) return &kAssistantKind;
  if (written.has("dflash_config")) return &kDFlashKind;
  const std::string speculator = written.string("speculators_model_type", "");
  if (!speculator.empty() && speculator != "eagle3") {
    written.reject("speculators_model_type",
                   str("is \"{:.100}\"; lanner reads eagle3", speculator));
  }
  return !speculator.empty() || written.has("draft_vocab_size") ? &kEagle3Kind : nullptr;
}

const HeadKind* kind_of(const GgufMetadata& metadata) {
  for (const HeadKind* kind : {&kEagle3Kind, &kDFlashKind, &kAssistantKind}) {
    if (metadata.string("general.architecture") == kind->architecture) return kind;
  }
  return nullptr;
}

const HeadKind* kind_of(const ModelFiles& files) {
  return files.gguf() ? kind_of(*files.gguf()) : kind_of(files.read_json("config.json"));
}

// A family's own GGUF, with the predictor and without the layers before it.
bool is_lone_predictor(const ModelFiles& files) {
  if (!files.gguf() || files.gguf()->has("split.count")) return false;
  const auto has = [&](std::string_view part) {
    return std::ranges::any_of(
        files.gguf_file()->header.tensors,
        [&](const GgufTensorEntry& entry) { return entry.name.find(part) != entry.name.npos; });
  };
  return has(".nextn.eh_proj.") && !has("blk.0.");
}

Checkpoint head_from_folder(const ModelFiles& files, const HeadKind& kind) {
  const Config written = files.read_json("config.json");
  Json keys = written.json();
  for (const char* nested :
       {"text_config", "transformer_layer_config", "eagle_config", "dflash_config"}) {
    keys.erase(nested);
    keys.update(written.section(nested).json());
  }
  if (&kind != &kAssistantKind) keys["model_type"] = kind.like;
  if (keys.contains("is_causal")) keys["block_is_causal"] = keys["is_causal"];
  const Config config = standard_config({std::move(keys), written.source()});
  Tensors tensors = read_safetensors(files);
  rename_tensors(tensors, {{"midlayer.", "layers.0."}, {"_codebook.weight", "_codebook"}});
  return {config, std::move(tensors), files.path().string()};
}

// The keys that only heads have.
void add_head_keys(const GgufMetadata& metadata, const HeadKind& kind, Json& config) {
  const auto key = [&](std::string_view name) { return str("{}.{}", kind.architecture, name); };
  for (const auto& [name, standard] : kHeadSizes) {
    if (const auto size = metadata.integer(key(name)); size > 0) config[standard] = *size;
  }
  for (const char* name : {"norm_before_residual", "norm_before_fc"}) {
    config[name] = metadata.boolean(key(name)).value_or(false);
  }
  if (const auto causal = metadata.boolean(key("attention.causal")))
    config["block_is_causal"] = *causal;
  if (const auto scale = metadata.number(key("logit_scale"))) config["output_multiplier"] = *scale;
  if (const auto scale = metadata.number(key("embedding_scale")))
    config["input_embedding_scale"] = *scale;
  if (const auto cap = metadata.number(key("final_logit_softcapping"))) {
    config["final_logit_softcapping"] = *cap;
  }
  if (const auto mask = metadata.integer("tokenizer.ggml.mask_token_id"))
    config["mask_token_id"] = *mask;
  std::vector<int64_t> layers = metadata.integers(key("target_layers"));
  config["eagle_aux_hidden_state_layer_ids"] = layers;
  for (int64_t& layer : layers) layer = std::max<int64_t>(layer, 0) - 1;  // from input to output
  config["target_layer_ids"] = layers;
  config["d2t_is_absolute"] = true;
}

Config head_gguf_config(const GgufMetadata& metadata, const HeadKind& kind, Tensors tensors,
                        int vocabulary) {
  std::deque<std::string> names;
  GgufMetadata::Values values;
  for (const auto& [name, value] : metadata.values()) {
    if (!name.starts_with(kind.architecture) || name.ends_with(".nextn_predict_layers")) continue;
    values[names.emplace_back(str("{}{}", kind.like, name.substr(kind.architecture.size())))] =
        value;
  }
  values["general.architecture"] = {
      .type = GgufType::String,
      .bytes = names.emplace_back(std::string(1, static_cast<char>(kind.like.size())) +
                                  std::string(7, '\0') + std::string(kind.like))};
  if (const auto tokens = metadata.values().find("tokenizer.ggml.tokens");
      tokens != metadata.values().end()) {
    vocabulary = static_cast<int>(std::min<int64_t>(tokens->second.count, kMaxConfigSize));
  }
  tensors.emplace("token_embd.weight", Weight{.rows = vocabulary});  // only its height is read
  Json config = gguf_config({metadata.source(), std::move(values)}, tensors).json();
  add_head_keys(metadata, kind, config);
  return {std::move(config), metadata.source()};
}

Checkpoint head_from_gguf(const ModelFiles& files, const HeadKind& kind, int vocabulary) {
  Tensors stored = files.gguf_file()->tensors();
  rename_tensors(stored, {{"blk.0.rope_freqs", "rope_freqs"}});
  const Config config = head_gguf_config(*files.gguf(), kind, stored, vocabulary);
  Tensors tensors = from_gguf_layout(stored, config);
  rename_tensors(tensors,
                 {{"blk.", "layers."},
                  {"attn_norm_2", "hidden_norm"},
                  {"enc.output_norm", &kind == &kDFlashKind ? "hidden_norm" : "input_norm"},
                  {"nextn.", ""},
                  {"attn_conv_base", "attention_conv.base_kernel"},
                  {"attn_conv_proj", "attention_conv.kernel_projection"},
                  {"ffn_conv_base", "mlp_conv.base_kernel"},
                  {"ffn_conv_proj", "mlp_conv.kernel_projection"},
                  {"selector_hidden", "candidate_selector.hidden_projection"},
                  {"selector_predecessor.weight", "candidate_selector.predecessor_codebook"},
                  {"selector_successor.weight", "candidate_selector.successor_codebook"}});
  return {config, std::move(tensors), files.path().string()};
}

// A head may be quantized already, and then stays as it is.
Checkpoint quantized_head(const Checkpoint& head, const BuildOptions& options) {
  const bool is_plain = std::ranges::none_of(
      head.tensors(), [](const auto& entry) { return is_quantized(entry.second.format); });
  return is_plain && !options.mix.empty() ? quantized(head, options.mix, options.threads) : head;
}

}  // namespace

bool is_draft_head(const Config& written) { return kind_of(written) != nullptr; }
bool is_draft_head(const GgufMetadata& metadata) { return kind_of(metadata) != nullptr; }
bool is_draft_head(const ModelFiles& files) { return kind_of(files) || is_lone_predictor(files); }

std::optional<std::filesystem::path> find_side_head(const ModelFiles& model,
                                                    std::string_view wanted) {
  if (!model.gguf()) return std::nullopt;
  const std::string own = lower_case(model.path().filename().string());
  std::vector<std::filesystem::path> beside;
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(
           std::filesystem::absolute(model.path()).parent_path(), unreadable)) {
    if (entry.path().extension() == ".gguf") beside.push_back(entry.path());
  }
  std::ranges::sort(beside);
  for (const std::string_view prefix : {"dflash-", "mtp-", "eagle3-"}) {
    if (!prefix.starts_with(wanted)) continue;
    for (const std::filesystem::path& path : beside) {
      std::string name = lower_case(path.stem().string());
      if (!name.starts_with(prefix) || path.filename() == model.path().filename()) continue;
      name.erase(0, prefix.size());
      // The head's name may end with a format of its own.
      for (const std::string& start : {name, name.substr(0, name.rfind('-'))}) {
        if (own.starts_with(start + '-') || own.starts_with(start + '.')) return path;
      }
    }
  }
  return std::nullopt;
}

Model with_own_head(Model model, const HeadOptions& options) {
  const std::shared_ptr<const Checkpoint> checkpoint = model.predictor;
  return models::mtp_head({std::move(model), *checkpoint, options});
}

Model with_head(Model model, const ModelFiles& head, const HeadOptions& options) {
  const HeadKind* kind = kind_of(head);
  if (!kind) {
    const Checkpoint checkpoint = quantized_head(open_checkpoint(head), options.build);
    return models::mtp_head({std::move(model), checkpoint, options});
  }
  const Checkpoint checkpoint =
      quantized_head(head.gguf() ? head_from_gguf(head, *kind, model.vocabulary_size)
                                 : head_from_folder(head, *kind),
                     options.build);
  model = kind->build({std::move(model), checkpoint, options});
  checkpoint.warn_about_unused();
  return model;
}

}  // namespace lanner
