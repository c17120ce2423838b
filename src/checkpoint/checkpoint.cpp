#include "checkpoint/checkpoint.h"

#include <cstring>

#include "base/json.h"
#include "base/log.h"
#include "base/sizes.h"
#include "checkpoint/gguf_config.h"
#include "checkpoint/gguf_file.h"
#include "checkpoint/layout.h"
#include "checkpoint/retrieval_config.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/standard_config.h"

namespace lanner {
namespace {

Config folder_config(const ModelFiles& files) {
  const std::string source = files.name_of("config.json");
  if (files.read("config.json")) return standard_config(files.read_json("config.json"));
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
    keys["retrieval"] = {{"pooling", retrieval->pooling},
                         {"max_tokens", retrieval->max_tokens},
                         {"dimensions", retrieval->dimensions}};
  }
  return {std::move(keys), config.source()};
}

bool same_weights(const Weight& a, const Weight& b) {
  if (a.format != b.format || a.rows != b.rows || a.cols != b.cols) return false;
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
  const auto table = tensors.find(*dialect_of(config).standard_name("token_embd.weight"));
  if (head == tensors.end() || table == tensors.end()) return;
  if (same_weights(head->second, table->second)) tensors.erase(head);
}

Checkpoint open_checkpoint(const ModelFiles& files) {
  const std::string source = files.path().string();
  const GgufMetadata* metadata = files.gguf();
  Tensors stored;
  if (metadata) {
    dialect_of(*metadata);  // an unknown family is the first thing to say
    stored = files.gguf_file()->tensors();
  }
  Config config = metadata ? gguf_config(*metadata, stored) : folder_config(files);
  if (const auto retrieval = read_retrieval_config(files); retrieval || config.has("retrieval")) {
    config = with_pooling(config, retrieval);
  }
  if (!metadata) stored = read_safetensors(files);
  try {
    stored = metadata ? from_gguf_layout(stored, config)
                      : from_safetensors_layout(std::move(stored), config);
  } catch (const Error& error) {
    fail("{}: {}", source, error.what());
  }
  drop_copied_head(stored, config);
  return {std::move(config), std::move(stored), source};
}

}  // namespace

Checkpoint::Checkpoint(const ModelFiles& files) : Checkpoint(open_checkpoint(files)) {
  is_gguf_ = files.gguf() != nullptr;
}

Checkpoint Checkpoint::with_tensors(Tensors tensors) const {
  Checkpoint other(config_, std::move(tensors), source_);
  other.is_gguf_ = is_gguf_;
  return other;
}

Weight Checkpoint::tensor(std::string_view name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    std::optional<std::string> own_name;
    if (is_gguf_) own_name = dialect_of(config_).gguf_name(name);
    fail("{}: the tensor {} is missing", source_, own_name.value_or(std::string(name)));
  }
  used_.emplace(name);
  return found->second;
}

Weight Checkpoint::matrix(std::string_view name, int64_t rows, int64_t cols) const {
  Weight weight = tensor(name);
  if (weight.rows != rows || weight.cols != cols) {
    const auto shape = [](int64_t r, int64_t c) {
      return r == 1 ? str("[{}]", c) : str("[{}, {}]", r, c);
    };
    fail("{}: {} has shape {}, but the config implies {}", source_, weight.name,
         shape(weight.rows, weight.cols), shape(rows, cols));
  }
  return weight;
}

void Checkpoint::ignore(std::string_view prefix) const {
  for (auto entry = tensors_.lower_bound(prefix);
       entry != tensors_.end() && entry->first.starts_with(prefix); ++entry) {
    used_.insert(entry->first);
  }
}

void Checkpoint::warn_about_unused() const {
  constexpr int kListed = 5;
  std::string names;
  int count = 0;
  for (const auto& [name, weight] : tensors_) {
    if (used_.contains(name) || ++count > kListed) continue;
    names += str("{}{:.200}", count > 1 ? ", " : "", weight.name);
  }
  if (count > kListed) names += str(" and {} more", count - kListed);
  if (count > 0) log_warning(str("{} has tensors that the model does not use: {}", source_, names));
}

}  // namespace lanner
