#include "models/files/open_checkpoint.h"

#include <cstring>

#include "base/json.h"
#include "base/option_name.h"
#include "base/sizes.h"
#include "checkpoint/gguf_file.h"
#include "checkpoint/safetensors.h"
#include "models/family.h"
#include "models/files/adapter_file.h"
#include "models/files/gguf_config.h"
#include "models/files/layout.h"
#include "models/files/retrieval_config.h"
#include "models/files/standard_config.h"

namespace lanner {
namespace {

[[noreturn]] void refuse_adapter_as_model(const ModelFiles& files) {
  const std::string base = read_adapter(files.path()).base_model;
  fail("{} is an adapter, and no whole model; name it with {} beside {:.200}",
       files.path().string(), option_name("lora"),
       base.empty() ? "the model that it is for" : base);
}

Config folder_config(const ModelFiles& files) {
  const std::string source = files.name_of("config.json");
  if (files.read("config.json")) return standard_config(files.read_json("config.json"));
  if (files.read(kAdapterConfigFile)) refuse_adapter_as_model(files);
  for (const auto& entry : std::filesystem::directory_iterator(files.path())) {
    if (entry.path().extension() != ".gguf") continue;
    fail("{} is missing; to run a GGUF, give the file itself, such as {}", source,
         entry.path().string());
  }
  fail("{} is missing, so this is not a model's folder", source);
}

Config with_pooling(const Config& config, const std::optional<RetrievalConfig>& retrieval) {
  Json keys = config.json();
  keys["retrieval"] = nullptr;
  if (retrieval) {
    keys["retrieval"] = {
        {"pooling", retrieval->pooling},       {"max_tokens", retrieval->max_tokens},
        {"dimensions", retrieval->dimensions}, {"dense_tanh", Json::array()},
        {"judges", retrieval->judges},         {"answers", retrieval->answers}};
    for (const auto& dense : retrieval->dense)
      keys["retrieval"]["dense_tanh"].push_back(int{dense.tanh});
  }
  return {std::move(keys), config.source()};
}

void add_dense_modules(const ModelFiles& files, const RetrievalConfig& retrieval,
                       Tensors& tensors) {
  int number = 2;
  for (const RetrievalConfig::Dense& dense : retrieval.dense) {
    Tensors own = read_safetensors(ModelFiles(files.path() / dense.folder));
    rename_tensors(own, {{"linear.", str("dense_{}.", number++)}});
    tensors.merge(own);
  }
}

bool same_weights(const Weight& a, const Weight& b) {
  if (a.encoding() != b.encoding() || !same_order(a.order, b.order) || a.rows != b.rows ||
      a.cols != b.cols)
    return false;
  const int64_t piece_rows = ceil_div<int64_t>(256 << 10, a.row_bytes());
  std::vector<std::byte> of_a, of_b;
  for (int64_t first = 0; first < a.rows; first += piece_rows) {
    of_a.resize(std::min(piece_rows, a.rows - first) * a.row_bytes());
    of_b.resize(of_a.size());
    a.read(first, of_a);
    b.read(first, of_b);
    if (std::memcmp(of_a.data(), of_b.data(), of_a.size()) != 0) return false;
  }
  return true;
}

// Some tied models store their embedding twice, which can be a fifth of their size.
void drop_copied_head(Tensors& tensors, const Config& config) {
  if (!config.flag("tie_word_embeddings")) return;
  const auto head = tensors.find("lm_head.weight");
  const auto table = tensors.find(*family_of(config).gguf.standard_name("token_embd.weight"));
  if (head == tensors.end() || table == tensors.end()) return;
  if (!same_weights(head->second, table->second)) return;
  table->second.changes = head->second.changes;
  tensors.erase(head);
}

}  // namespace

Checkpoint open_checkpoint(const ModelFiles& files, const EditTensors& edit) {
  const std::string source = files.path().string();
  const GgufMetadata* metadata = files.gguf();
  Tensors stored;
  if (metadata) {
    if (metadata->string("general.type") == "adapter") refuse_adapter_as_model(files);
    family_of(*metadata);  // an unknown family is the first thing to say
    stored = files.gguf_file()->tensors();
  }
  Config config = metadata ? gguf_config(*metadata, stored) : folder_config(files);
  const auto retrieval = read_retrieval_config(files);
  if (retrieval || config.has("retrieval")) {
    config = with_pooling(config, retrieval);
  }
  if (!metadata) stored = read_safetensors(files);
  try {
    stored = metadata ? from_gguf_layout(stored, config)
                      : from_safetensors_layout(std::move(stored), config, edit);
    if (metadata && edit) edit(stored, config);
  } catch (const Error& error) {
    fail("{}: {}", source, error.what());
  }
  if (retrieval && !metadata) add_dense_modules(files, *retrieval, stored);
  drop_copied_head(stored, config);
  Checkpoint::StoredName stored_name;
  if (metadata) {
    stored_name = [gguf = &family_of(config).gguf](auto name) { return gguf->gguf_name(name); };
  }
  return {std::move(config), std::move(stored), source, stored_name};
}

}  // namespace lanner
