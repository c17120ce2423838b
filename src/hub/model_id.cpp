#include "hub/model_id.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"

namespace lanner {
namespace {

bool is_hub_name(std::string_view part) {
  const auto is_allowed = [](unsigned char c) {
    return std::isalnum(c) || c == '-' || c == '_' || c == '.';
  };
  return !part.empty() && part.size() <= 96 && part[0] != '.' &&
         std::ranges::all_of(part, is_allowed);
}

// It becomes a path in the cache. It may have several parts, as refs/pr/1 does.
bool is_revision(std::string_view revision) {
  const size_t slash = revision.find('/');
  return revision.size() <= 200 && is_hub_name(revision.substr(0, slash)) &&
         (slash == revision.npos || is_revision(revision.substr(slash + 1)));
}

// What follows the first `mark`, up to any `other` mark.
std::string_view part_after(std::string_view model, char mark, char other) {
  const std::string_view rest = model.substr(model.find(mark) + 1);
  return rest.substr(0, rest.find(other));
}

}  // namespace

std::string ModelId::spelling() const {
  return repository + (tag.empty() ? "" : ':' + tag) +
         (revision == kMainBranch ? "" : '@' + revision);
}

std::optional<ModelId> parse_model_id(std::string_view model) {
  for (const std::string_view prefix : {"https://", "huggingface.co/", "hf.co/"}) {
    if (model.starts_with(prefix)) model.remove_prefix(prefix.size());
  }
  const std::string_view name = model.substr(0, model.find_first_of(":@"));
  const size_t slash = name.find('/');
  if (slash == name.npos || !is_hub_name(name.substr(0, slash)) ||
      !is_hub_name(name.substr(slash + 1))) {
    return {};
  }
  // A name like dir/model.gguf is far more often a mistyped path than a repository.
  if (name == model && (name.ends_with(".gguf") || name.ends_with(".safetensors"))) return {};
  ModelId id{.repository = std::string(name)};
  if (model.find(':') != model.npos) id.tag = part_after(model, ':', '@');
  if (model.find('@') != model.npos) id.revision = part_after(model, '@', ':');
  return is_revision(id.revision) ? std::optional(id) : std::nullopt;
}

std::string advice_on_short_name(std::string_view model) {
  const std::string_view name = model.substr(0, model.find(':'));
  if (!is_hub_name(name) || name.ends_with(".gguf") || name.ends_with(".safetensors")) return "";
  return str(
      ". Ollama's short names are not known here: find the model at "
      "https://huggingface.co/models?search={} and give it as owner/name, or owner/name-GGUF:TAG, "
      "such as Qwen/Qwen3-8B-GGUF:Q4_K_M",
      name);
}

}  // namespace lanner
