#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace lanner::jinja {

struct Statement;

// A Jinja template, with the settings that Transformers gives chat templates. Any number of
// threads may render one.
class Template {
 public:
  // Throws TemplateError.
  explicit Template(std::string_view source);

  // Throws TemplateError, or Refusal if the template itself raises.
  MarkedText render(const Dict& variables, const Limits& limits = {}) const;

 private:
  std::shared_ptr<const std::vector<Statement>> body_;
};

}  // namespace lanner::jinja
