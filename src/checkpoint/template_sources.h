#pragma once

#include <optional>
#include <string>

namespace lanner {

class ModelFiles;

struct TemplateSource {
  std::string text, name;
};

// The model's template of that name, such as "default" or "tool_use", wherever it keeps it.
std::optional<TemplateSource> find_template(const ModelFiles& files, const std::string& name);

}  // namespace lanner
