// Anthropic's /v1/messages.

#include <algorithm>

#include "api/request/chat.h"
#include "api/request/constraints.h"
#include "api/request/content.h"
#include "base/json.h"
#include "server/anthropic/messages_reply.h"
#include "server/anthropic/messages_tools.h"
#include "server/dialects.h"
#include "server/http_fields.h"

namespace lanner {
namespace {

// Claude Code opens its system prompt with this line. It differs in every request, so that keeping
// it would leave nothing for the prefix cache.
constexpr std::string_view kBillingHeader = "x-anthropic-billing-header:";

std::vector<RequestField> blocks_of(const RequestField& content) {
  if (content.is_string()) return {content};
  if (content && !content.is_list()) content.reject("must be a string or a list of blocks");
  return content.items();
}

std::string block_type(const RequestField& block) {
  return block.is_string() ? "text" : block["type"].string();
}

std::string system_text(const RequestField& system) {
  std::string joined;
  for (const RequestField& block : blocks_of(system)) {
    const bool untyped = !block.is_string() && !block["type"];
    std::string text = untyped ? block["text"].string() : read_part_text(block, Media::Refuse);
    if (text.starts_with(kBillingHeader)) {
      text.erase(0, text.find_first_not_of('\n', text.find('\n')));
    }
    if (!text.empty()) joined += (joined.empty() ? "" : "\n\n") + text;
  }
  return joined;
}

Json tool_message(const RequestField& result, MessageTools& tools) {
  Json parts = Json::array();
  for (const RequestField& block : blocks_of(result["content"])) {
    parts.push_back(block_type(block) == "tool_reference"
                        ? text_part(tools.expand(block["tool_name"].string()))
                        : read_content_part(block, Media::Omit));
  }
  // Templates have no place for this flag, so it goes into the text.
  if (result["is_error"].flag(false) || result["status"].string_or_empty() == "failed") {
    if (parts.empty() || parts[0]["type"] != "text") parts.insert(parts.begin(), text_part(""));
    parts[0]["text"].get_ref<std::string&>().insert(0, "Error: ");
  }
  return {{"role", "tool"},
          {"tool_call_id", result["tool_use_id"].string()},
          {"content", std::move(parts)}};
}

// Each tool result is a message of its own, ahead of what the user adds.
void add_user_blocks(const RequestField& content, Media media, MessageTools& tools,
                     Json& messages) {
  Json parts = Json::array();
  bool has_results = false;
  for (const RequestField& block : blocks_of(content)) {
    if (block_type(block) == "tool_result") {
      has_results = true;
      messages.push_back(tool_message(block, tools));
    } else {
      parts.push_back(read_content_part(block, media));
    }
  }
  if (!parts.empty() || !has_results) messages.push_back({{"role", "user"}, {"content", parts}});
}

Json assistant_message(const RequestField& content) {
  Json message = {{"role", "assistant"}};
  std::string text, reasoning;
  for (const RequestField& block : blocks_of(content)) {
    const std::string type = block_type(block);
    if (type == "tool_use") {
      const RequestField input = block["input"];
      const std::string arguments = !input              ? "{}"
                                    : input.is_string() ? input.string()
                                                        : dump_json(input.json());
      message["tool_calls"].push_back(
          function_call(block["id"].string(), block["name"].string(), arguments));
    } else if (type != "redacted_thinking") {
      (type == "thinking" ? reasoning : text) += read_part_text(block, Media::Omit);
    }
  }
  message["content"] = text;
  if (!reasoning.empty()) message["reasoning_content"] = reasoning;
  return message;
}

void add_messages(const RequestField& field, MessageTools& tools, Json& chat) {
  const std::vector<RequestField> given = field.required().items();
  if (given.empty()) field.reject("is empty");
  const MediaRule media(given);
  const RequestField* last_user = given.data();
  for (const RequestField& message : given) {
    if (message["role"].string() == "user") last_user = &message;
  }
  for (const RequestField& message : given) {
    const std::string role = message["role"].string();
    const RequestField content = message["content"];
    if (role == "user") {
      add_user_blocks(content.required(), media.of(message), tools, chat["messages"]);
    } else if (role == "assistant") {
      chat["messages"].push_back(assistant_message(content.required()));
    } else if (role == "system") {
      if (chat.value("reasoning_effort", "") != "none") {
        set_reasoning_effort(message["output_config"]["effort"], chat);
      }
      const bool cleared =
          message["clear_at"].string_or_empty() == "next_user_message" && &message < last_user;
      if (cleared || !content) continue;
      chat["messages"].push_back({{"role", role}, {"content", system_text(content)}});
    } else {
      message["role"].reject("must be user, assistant or system");
    }
  }
}

// A last message of the assistant's is the start of its answer.
void continue_prefill(Json& chat) {
  Json& messages = chat["messages"];
  if (messages.empty()) return;
  const Json& last = messages.back();
  if (last["role"] != "assistant" || last.contains("tool_calls")) return;
  if (last["content"].get_ref<const std::string&>().empty()) {
    messages.erase(messages.size() - 1);
  } else {
    chat["add_generation_prompt"] = false;
    chat["continue_final_message"] = true;
  }
}

void refuse_anthropic_services(const RequestField& body) {
  refuse_fields(body, {"mcp_servers", "container", "compaction", "thread"});
  refuse_fields(body["output_config"], {"task_budget"});
  refuse_fields(body["resumption"], {"token"});
  // Claude Code asks for past reasoning to be kept or cleared, which here the template decides.
  for (const RequestField& edit : body["context_management"]["edits"].items()) {
    const std::string type = edit["type"].string();
    if (type.starts_with("clear_thinking")) continue;
    edit.reject(str("is of type {:.60}, which is not supported", type));
  }
}

}  // namespace

Json chat_of_message(const RequestField& body) {
  refuse_anthropic_services(body);
  Json chat = new_chat(body);
  if (const std::string system = system_text(body["system"]); !system.empty()) {
    chat["messages"].push_back({{"role", "system"}, {"content", system}});
  }
  MessageTools tools(body);
  add_messages(body["messages"], tools, chat);
  continue_prefill(chat);
  std::move(tools).add_to(chat);
  return chat;
}

Translation translate_message(const RequestField& body, const ServedModel& model) {
  body["max_tokens"].required();
  refuse_fields(body, {"logprobs", "top_logprobs"}, "has no place in a message");
  Request request = read_chat_fields(body, chat_of_message(body), {.allows_no_output = true});
  constrain_to_format(body["output_config"]["format"], request);
  constrain_to_format(body["output_format"], request);
  return {std::move(request), make_message_reply(body["stream"].flag(false), model.name)};
}

}  // namespace lanner
