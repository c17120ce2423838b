#include "checkpoint/checkpoint.h"

#include "base/json.h"
#include "base/log.h"
#include "checkpoint/gguf_config.h"
#include "checkpoint/gguf_file.h"
#include "checkpoint/layout.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/standard_config.h"

namespace lanner {
namespace {

Config folder_config(const ModelFiles& files) {
  const std::string source = files.name_of("config.json");
  if (const auto text = files.read("config.json")) {
    return standard_config({parse_json(*text, source), source});
  }
  for (const auto& entry : std::filesystem::directory_iterator(files.path())) {
    if (entry.path().extension() != ".gguf") continue;
    fail("{} is missing; to run a GGUF, give the file itself, such as {}", source,
         entry.path().string());
  }
  fail("{} is missing, so this is not a model's folder", source);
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
  if (!metadata) stored = read_safetensors(files);
  try {
    stored = metadata ? from_gguf_layout(stored, config)
                      : from_safetensors_layout(std::move(stored), config);
  } catch (const Error& error) {
    fail("{}: {}", source, error.what());
  }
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
    if (is_gguf_) {
      own_name = dialect_of_model_type(config_.string("model_type"), source_).gguf_name(name);
    }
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
