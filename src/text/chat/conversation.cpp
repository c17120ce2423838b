#include "text/chat/conversation.h"

#include <algorithm>
#include <initializer_list>

#include "base/json.h"
#include "text/chat/effort.h"
#include "text/chat/request_field.h"
#include "text/jinja/printing.h"

namespace lanner {
namespace {

using jinja::Origin;
using jinja::Text;
using jinja::Value;

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

Value marked(const Json& json) { return Value::from_json(json, Origin::Request); }

ContentPart read_part(const RequestField& part, int& images) {
  if (part["type"].string() == "image") return {.image = images++};
  const bool thinking = part["type"].string() == "thinking";
  return {part[thinking ? "thinking" : "text"].string(), thinking};
}

Value decode_arguments(const std::string& text) {
  try {
    const Json arguments = parse_json(text, "arguments");
    return arguments.is_object() ? marked(arguments) : Value();
  } catch (const InvalidRequest&) {
    return {};
  }
}

PastCall read_call(const RequestField& field) {
  const RequestField function = field["function"] ? field["function"] : field;
  const RequestField arguments = function["arguments"];
  PastCall call{field["id"].string_or_empty(), function["name"].string(), jinja::Dict()};
  if (!arguments.is_string()) {
    if (arguments) call.arguments = marked(arguments.object());
  } else if (arguments.string().find_first_not_of(" \t\r\n") != std::string::npos) {
    call.arguments_text = arguments.string();
    call.arguments = decode_arguments(call.arguments_text);
  }
  return call;
}

Message read_message(const RequestField& field, int& images) {
  Message message{.role = field["role"].string(),
                  .call_id = field["tool_call_id"].string_or_empty(),
                  .name = field["name"].string_or_empty()};
  if (message.role == "function") message.role = "tool";

  if (const RequestField content = field["content"]; content.is_string()) {
    message.content.push_back({content.string()});
  } else if (content && message.role == "tool" && field.object().at("content").is_object()) {
    message.content.push_back({std::string(to_json(marked(content.object()), {}).view())});
  } else if (content && !field.object().at("content").is_array()) {
    content.reject("must be a string or a list of parts");
  } else {
    for (const RequestField& part : content.items()) {
      message.content.push_back(read_part(part, images));
    }
  }
  if (!field["content"] && !is_one_of(message.role, {"assistant", "tool"})) {
    field["content"].reject("");
  }

  for (const std::string_view key : {"reasoning_content", "reasoning", "thinking"}) {
    if (field[key] && message.reasoning.value_or("").empty())
      message.reasoning = field[key].string();
  }
  for (const RequestField& call : field["tool_calls"].items()) {
    message.calls.push_back(read_call(call));
  }
  if (field["function_call"]) message.calls.push_back(read_call(field["function_call"]));

  for (const auto& [key, value] : field.object().get_ref<const Json::object_t&>()) {
    if (!value.is_null() &&
        !is_one_of(key, {"role", "content", "name", "tool_call_id", "tool_calls", "function_call",
                         "reasoning_content", "reasoning", "thinking"})) {
      message.other_fields.emplace_back(Text(key, Origin::Request), marked(value));
    }
  }
  return message;
}

Value read_tool(const RequestField& field) {
  const RequestField function = field["function"];
  if (function["name"].string().empty()) function["name"].reject("is empty");
  if (function["description"]) function["description"].string();
  if (function["parameters"]) function["parameters"].object();

  Json shown = field.object();
  shown.erase(kEnforcedParameters);
  const Value whole = marked(shown);
  // SDKs send null for what is unset, and templates would print it.
  jinja::Dict described;
  for (const auto& [key, value] : whole.dict().find("function")->dict().entries()) {
    if (!value.is_none()) described.set(key, value);
  }
  jinja::Dict tool = jinja::Dict::of(whole.dict().entries());
  tool.set("function", std::move(described));
  return tool;
}

}  // namespace

bool Message::has_images() const {
  return std::ranges::any_of(content,
                             [](const ContentPart& part) { return part.image.has_value(); });
}

Conversation read_conversation(const Json& json) {
  const RequestField request(json);
  Conversation conversation;
  for (int images = 0; const RequestField& message : request["messages"].items()) {
    conversation.messages.push_back(read_message(message, images));
  }
  if (conversation.messages.empty()) request["messages"].reject("is empty");
  for (const RequestField& tool : request["tools"].items()) {
    if (!tool["defer_loading"].flag(false)) conversation.tools.push_back(read_tool(tool));
  }

  conversation.effort = read_effort(request["reasoning_effort"]);
  if (const RequestField variables = request["chat_template_kwargs"]) {
    conversation.variables = marked(variables.object()).dict().entries();
    for (const std::string_view name : {"messages", "tools", "add_generation_prompt"}) {
      if (variables.object().contains(name)) {
        variables.reject(str("may not set '{}', which is a field of the request", name));
      }
    }
  }

  const bool continues = request["continue_final_message"].flag(false);
  conversation.continue_final_message = continues;
  conversation.add_generation_prompt = request["add_generation_prompt"].flag(!continues);
  if (continues && conversation.add_generation_prompt) {
    request["continue_final_message"].reject("and add_generation_prompt cannot both be true");
  }
  return conversation;
}

}  // namespace lanner
