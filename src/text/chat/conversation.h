#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "text/jinja/value.h"

namespace lanner {

// Beside a tool's `function`: a schema that takes the place of its `parameters` when calls are
// generated and read, and that the model is not shown.
inline constexpr const char* kEnforcedParameters = "enforced_parameters";

struct ContentPart {
  std::string text;
  bool thinking = false;
  std::optional<int> image;  // its number among the conversation's images; it then has no text
};

struct PastCall {
  std::string id, name;
  jinja::Value arguments;      // undefined if the text is no JSON object, as when cut off
  std::string arguments_text;  // as the request spelled them, if it gave a string
};

struct Message {
  std::string role;
  std::vector<ContentPart> content;  // empty for null
  std::optional<std::string> reasoning;
  std::vector<PastCall> calls;
  std::string call_id, name;
  std::vector<jinja::Dict::Entry> other_fields;

  bool has_images() const;
};

// A chat request, checked, and not yet adapted to any template.
struct Conversation {
  std::vector<Message> messages;
  std::vector<jinja::Value> tools;
  std::optional<size_t> effort;  // an index into kEffortLevels
  std::vector<jinja::Dict::Entry> variables;
  bool add_generation_prompt = true;
  bool continue_final_message = false;
};

// Throws InvalidRequest, naming the field.
Conversation read_conversation(const Json& request);

}  // namespace lanner
