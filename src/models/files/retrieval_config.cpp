#include "models/files/retrieval_config.h"

#include <algorithm>

#include "base/json.h"
#include "checkpoint/gguf_file.h"
#include "checkpoint/safetensors.h"
#include "models/family.h"
#include "models/files/standard_config.h"

namespace lanner {
namespace {

// As older files name each mode, after "pooling_mode_".
constexpr std::pair<std::string_view, std::string_view> kPoolingFlags[] = {
    {"cls_token", "cls"},
    {"max_tokens", "max"},
    {"mean_tokens", "mean"},
    {"mean_sqrt_len_tokens", "mean_sqrt_len_tokens"},
    {"weightedmean_tokens", "weightedmean"},
    {"lasttoken", "lasttoken"}};

// "Sigmoid", of "torch.nn.modules.activation.Sigmoid".
std::string class_name(const std::string& path) { return path.substr(path.rfind('.') + 1); }

std::vector<Config> read_modules(const ModelFiles& files) {
  const std::string source = files.name_of("modules.json");
  const Json list = parse_json(files.read("modules.json").value_or("[]"), source);
  if (!list.is_array()) fail("{} must hold a list", source);
  std::vector<Config> modules;
  for (const Json& module : list) modules.emplace_back(module, source);
  return modules;
}

bool has_module(const std::vector<Config>& modules, std::string_view type) {
  return std::ranges::any_of(
      modules, [&](auto& module) { return class_name(module.string("type")) == type; });
}

Config module_config(const ModelFiles& files, const Config& module) {
  const std::string name =
      (std::filesystem::path(module.string("path")) / "config.json").generic_string();
  if (!stays_in_folder(name)) module.reject("path", "must name a folder inside the model's");
  if (!files.read(name)) fail("{} is missing; modules.json needs it", files.name_of(name));
  return files.read_json(name);
}

RetrievalConfig::Dense read_dense(const ModelFiles& files, const Config& module) {
  const Config dense = module_config(files, module);
  const std::string activation = class_name(dense.string("activation_function", "Tanh"));
  if (activation != "Identity" && activation != "Tanh") {
    dense.reject("activation_function", str("is {:.40}; lanner has Identity and Tanh", activation));
  }
  for (const char* key : {"module_input_name", "module_output_name"}) {
    if (dense.string(key, "sentence_embedding") != "sentence_embedding") {
      dense.reject(key, "must be sentence_embedding");
    }
  }
  if (dense.flag("use_residual")) dense.reject("use_residual", "must be false");
  return {module.string("path"), activation == "Tanh"};
}

void read_answers(const ModelFiles& files, const Config& module, RetrievalConfig& retrieval) {
  const Config score = module_config(files, module);
  retrieval.judges = true;
  retrieval.answers = {score.integer("true_token_id")};
  if (score.has("false_token_id")) retrieval.answers.push_back(score.integer("false_token_id"));
  const Config options = files.read_json("sentence_bert_config.json").section("processing_kwargs");
  retrieval.template_variables = dump_json(options.section("chat_template").json());
}

void read_pooling(const ModelFiles& files, const Config& module, bool is_encoder,
                  RetrievalConfig& retrieval) {
  const Config pooling = module_config(files, module);
  std::vector<std::string> modes = pooling.strings("pooling_mode");
  for (const auto& [flag, mode] : kPoolingFlags) {
    if (!pooling.has("pooling_mode") && pooling.flag(str("pooling_mode_{}", flag))) {
      modes.emplace_back(mode);
    }
  }
  if (modes.size() > 1) pooling.reject("pooling_mode", "joins several modes, and lanner takes one");
  const std::string& mode = retrieval.pooling = modes.empty() ? "mean" : modes[0];
  if (mode != "lasttoken" && !(is_encoder && (mode == "mean" || mode == "cls"))) {
    pooling.reject("pooling_mode",
                   str("is {:.40}; lanner has mean, cls and lasttoken for encoders, "
                       "and lasttoken for decoders",
                       mode));
  }
  const bool has_prompts = std::ranges::any_of(
      retrieval.prompts, [](const auto& named) { return !named.second.empty(); });
  if (has_prompts && mode != "lasttoken" && !pooling.flag("include_prompt", true)) {
    pooling.reject("include_prompt", "is false, and lanner pools every token");
  }
}

void read_prompts(const Config& settings, RetrievalConfig& retrieval) {
  const Config prompts = settings.section("prompts");
  for (const auto& named : prompts.json().items()) {
    retrieval.prompts[named.key()] = prompts.string(named.key(), "");
  }
  if (!settings.has("default_prompt_name")) return;
  const auto found = retrieval.prompts.find(settings.string("default_prompt_name"));
  if (found == retrieval.prompts.end()) settings.reject("default_prompt_name", "names no prompt");
  retrieval.default_prompt = found->second;
}

// Each version of sentence-transformers has kept the activation in another place.
void read_score(const Config& model, const Config& settings, RetrievalConfig& retrieval) {
  const auto listed = static_cast<int>(model.section("id2label").json().size());
  if (const int labels = listed > 0 ? listed : model.size("num_labels", 2);
      labels != 1 && !retrieval.judges) {
    model.reject("id2label",
                 str("has {} labels, so this is a classifier; a reranker has one", labels));
  }
  std::string activation = model.string("sbert_ce_default_activation_function", "Sigmoid");
  for (const Config& newer : {model.section("sentence_transformers"), settings}) {
    activation = class_name(newer.string("activation_fn", activation));
  }
  if (activation != "Sigmoid" && activation != "Identity") {
    fail("{}: the score's activation is {:.40}; lanner has Sigmoid and Identity", model.source(),
         activation);
  }
  retrieval.pooling = "score";
  retrieval.sigmoid = activation == "Sigmoid";
}

int stated_max_tokens(const ModelFiles& files) {
  const int stated = files.read_json("sentence_bert_config.json").size("max_seq_length", 0);
  // Transformers writes "no limit" as 1e30.
  const double of_tokenizer =
      files.read_json("tokenizer_config.json").number("model_max_length", 0);
  if (stated > 0 || of_tokenizer < 1 || of_tokenizer > kMaxConfigSize) return stated;
  return static_cast<int>(of_tokenizer);
}

std::optional<RetrievalConfig> from_folder(const ModelFiles& files) {
  const Config model = standard_config(files.read_json("config.json"));
  const bool is_encoder = family_of(model).is_encoder;
  const std::vector<Config> modules = read_modules(files);
  const bool pools = has_module(modules, "Pooling");
  const bool judges = !pools && family_of(model).judges_pairs && has_module(modules, "LogitScore");
  if (!pools && !is_encoder && !judges) return std::nullopt;

  const Config settings = files.read_json("config_sentence_transformers.json");
  RetrievalConfig retrieval{.max_tokens = stated_max_tokens(files),
                            .dimensions = settings.size("truncate_dim", 0)};
  read_prompts(settings, retrieval);
  bool is_pooled = false;
  for (const Config& module : modules) {
    const std::string type = class_name(module.string("type"));
    if (type == "Pooling") {
      read_pooling(files, module, is_encoder, retrieval);
      is_pooled = true;
    } else if (type == "Dense" && is_pooled && !retrieval.normalize) {
      retrieval.dense.push_back(read_dense(files, module));
    } else if (type == "LogitScore" && judges) {
      read_answers(files, module, retrieval);
    } else if (type == "Normalize") {
      retrieval.normalize = true;
    } else if (type != "Transformer") {
      fail(
          "{} has a {:.40} module; lanner has Transformer, Pooling, Dense and Normalize, in that "
          "order",
          module.source(), type);
    }
  }
  const auto classifies = [](auto& name) { return name.ends_with("ForSequenceClassification"); };
  if (judges || (!pools && std::ranges::any_of(model.strings("architectures"), classifies))) {
    read_score(model, settings, retrieval);
  }
  return retrieval;
}

// A GGUF keeps only the pooling. Normalizing is what llama.cpp's users expect, and the sigmoid is
// sentence-transformers' default.
std::optional<RetrievalConfig> from_gguf(const GgufFile& file) {
  constexpr const char* kModes[] = {"mean", "mean", "cls", "lasttoken", "score"};
  constexpr int64_t kNone = 0, kLast = 3, kRank = 4;
  const GgufMetadata& metadata = file.header.metadata;
  const Family& family = family_of(metadata);
  const std::string key = str("{}.pooling_type", family.gguf.architecture);
  int64_t type = metadata.integer(key).value_or(kNone);
  if (type == kNone && !family.is_encoder) return std::nullopt;
  if (type == kRank && family.judges_pairs) {
    const auto text = metadata.string("tokenizer.chat_template.rerank");
    if (!text) fail("{} reranks, but has no tokenizer.chat_template.rerank", metadata.source());
    return RetrievalConfig{
        .pooling = "score", .sigmoid = true, .judges = true, .pair_text = std::string(*text)};
  }
  if (type < kNone || type > kRank || (type != kLast && !family.is_encoder)) {
    fail("{}: {} is {}, which lanner lacks for this family", metadata.source(), key, type);
  }
  const auto has = [&](std::string_view name) {
    return std::ranges::count(file.header.tensors, name, &GgufTensorEntry::name) > 0;
  };
  if (type == kNone && has("cls.output.weight")) type = kRank;
  if (type == kRank && !has("cls.weight")) {
    fail(
        "{} was converted without its pooler (cls.weight), so its scores would be wrong; use the "
        "original model",
        metadata.source());
  }
  RetrievalConfig retrieval{.pooling = kModes[type], .normalize = true, .sigmoid = true};
  while (has(str("dense_{}.weight", retrieval.dense.size() + 2))) retrieval.dense.emplace_back();
  return retrieval;
}

}  // namespace

std::optional<RetrievalConfig> read_retrieval_config(const ModelFiles& files) {
  return files.gguf_file() ? from_gguf(*files.gguf_file()) : from_folder(files);
}

}  // namespace lanner
