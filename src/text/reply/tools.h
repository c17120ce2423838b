#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "text/grammar/rule.h"

namespace lanner {

struct ToolParameter {
  std::string name;
  std::string pointer;  // to its schema, within the tool's; empty if it has none
  unsigned types = 0;   // JsonTypes
  bool required = false;
  bool restricts_strings = false;  // by an enum, a pattern, a format or a length
};

struct Tool {
  std::string name;
  std::shared_ptr<const Json> schema;  // of the arguments
  std::vector<ToolParameter> parameters;
  bool enforced = false;  // the arguments must follow the schema, and not only be well formed

  // The arguments as JSON, or with Gemma's strings if a delimiter is given.
  Rule arguments_rule(std::string string_delimiter = "") const;
  // Throws InvalidRequest if the schema says more of the arguments than `parameters` holds.
  void require_plain_parameters() const;
};

// The tools that a request lets the model call.
struct ToolOffer {
  enum class Choice : uint8_t {
    Auto,
    Restricted,  // as Auto, but the prompt shows more tools than these
    Required,
    Forbidden,
  };

  std::map<std::string, Tool, std::less<>> tools;  // none if they are forbidden
  Choice choice = Choice::Auto;
  bool parallel = true;

  // Whether an unconstrained model could break the request's terms.
  bool needs_constraint() const;
};

// Throws InvalidRequest.
ToolOffer read_tool_offer(const Json& request);

}  // namespace lanner
