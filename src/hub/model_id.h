#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lanner {

inline constexpr std::string_view kMainBranch = "main";

// A model on the Hugging Face hub: owner/name[:TAG][@REVISION], with those two in either order.
struct ModelId {
  std::string repository, tag;
  std::string revision{kMainBranch};  // a branch, a git tag or a commit

  // In the shortest form that parse_model_id reads.
  std::string spelling() const;
};

std::optional<ModelId> parse_model_id(std::string_view model);

// For a name such as Ollama gives its models, a sentence to add to an error; otherwise nothing.
std::string advice_on_short_name(std::string_view model);

}  // namespace lanner
