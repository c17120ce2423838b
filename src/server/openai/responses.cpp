// OpenAI's /v1/responses.

#include <algorithm>

#include "api/request/chat.h"
#include "api/request/constraints.h"
#include "api/request/content.h"
#include "base/json.h"
#include "server/dialects.h"
#include "server/history.h"
#include "server/http_fields.h"
#include "server/openai/responses_reply.h"
#include "server/openai/stored_responses.h"

namespace lanner {
namespace {

constexpr const char* kNotStored =
    "refers to state that this server does not store; give previous_response_id, or the whole "
    "conversation as input";

// Turns input items into chat messages. A turn of the assistant's comes as several items.
class ItemReader {
 public:
  ItemReader(Toolbox& tools, Json& chat) : tools_(tools), chat_(chat) {}

  void add_instructions(const std::string& text) {
    if (messages.size() == 1 && last_role() == "system") {
      append(messages.back(), "content", "\n\n" + text);
    } else {
      messages.push_back({{"role", "system"}, {"content", text}});
    }
  }

  void add_user(const RequestField& content, Media media) {
    messages.push_back({{"role", "user"}, {"content", read_content(content, media)}});
  }

  void add(const RequestField& item, Media media) {
    const std::string type = item["type"] ? item["type"].string() : "message";
    if (type == "message") {
      add_message(item, media);
    } else if (type == "agent_message") {  // from another of Codex's agents
      add_user(item["content"], Media::Omit);
    } else if (type == "reasoning") {
      const RequestField parts = item[item["content"].json().empty() ? "summary" : "content"];
      const std::string text = read_content_text(parts, Media::Omit, "");
      if (!text.empty()) append(assistant_turn(), "reasoning_content", text);
    } else if (type == "function_call") {
      add_call(item, tools_.name_in(item), item["arguments"].string());
    } else if (type == "custom_tool_call") {
      add_call(item, tools_.name_in(item), custom_arguments(item["input"].string()));
    } else if (type == "tool_search_call") {
      const RequestField arguments = item["arguments"];
      add_call(item, kToolSearchName,
               arguments.is_string() ? arguments.string() : dump_json(arguments.json()));
    } else if (type == "function_call_output" || type == "custom_tool_call_output") {
      add_result(item, read_content(item["output"], Media::Omit));
    } else if (type == "tool_search_output") {
      add_result(item, tools_.load(item["tools"]));
    } else if (type == "configuration_update") {
      refuse_fields(item, {"text", "tools"}, "is not supported; give it in the request itself");
      set_reasoning_effort(item["reasoning"]["effort"], chat_);
    } else if (type != "additional_tools" && type != "web_search_call") {
      // Toolbox has read additional_tools, and what a web search found is in the next message.
      item.reject(str("is of type {:.60}, which is not supported", type));
    }
  }

  Json::array_t messages;

 private:
  static void append(Json& message, const char* key, const std::string& text) {
    message.emplace(key, "").first->get_ref<std::string&>() += text;
  }

  std::string last_role() const {
    return messages.empty() ? "" : messages.back()["role"].get<std::string>();
  }

  Json& assistant_turn() {
    if (last_role() != "assistant") messages.push_back({{"role", "assistant"}, {"content", ""}});
    return messages.back();
  }

  void add_message(const RequestField& item, Media media) {
    const std::string role = item["role"].string();
    const RequestField content = item["content"].required();
    if (role == "user") {
      add_user(content, media);
    } else if (role == "assistant") {
      append(assistant_turn(), "content", read_content_text(content, media, ""));
    } else if (role == "system" || role == "developer") {
      add_instructions(read_content_text(content, media, "\n\n"));
    } else {
      item["role"].reject("must be user, assistant, system or developer");
    }
  }

  void add_call(const RequestField& item, const std::string& name, const std::string& arguments) {
    assistant_turn()["tool_calls"].push_back(
        function_call(item["call_id"].string_or_empty(), name, arguments));
  }

  void add_result(const RequestField& item, Json content) {
    messages.push_back({{"role", "tool"},
                        {"tool_call_id", item["call_id"].string_or_empty()},
                        {"content", std::move(content)}});
  }

  Toolbox& tools_;
  Json& chat_;
};

// Keeps only the reasoning that follows the user's last message.
void drop_earlier_reasoning(Json::array_t& messages) {
  bool is_earlier = false;
  for (auto message = messages.rbegin(); message != messages.rend(); ++message) {
    is_earlier = is_earlier || (*message)["role"] == "user";
    if (is_earlier) message->erase("reasoning_content");
  }
}

Json chat_of_response(const RequestField& body, Toolbox& tools, const ServedModel& model) {
  Json chat = new_chat(body);
  ItemReader reader(tools, chat);
  if (const std::string text = body["instructions"].string_or_empty(); !text.empty()) {
    reader.add_instructions(text);
  }
  const RequestField input = body["input"].required();
  if (input.is_list()) {
    const std::vector<RequestField> items = input.items();
    const MediaRule media(items);
    for (const RequestField& item : items) reader.add(item, media.of(item));
  } else {
    reader.add_user(input, Media::Refuse);
  }
  if (reader.messages.empty()) input.reject("has no message");

  if (body["reasoning"]["context"].string_or_empty() == "current_turn") {
    drop_earlier_reasoning(reader.messages);
  }
  chat["messages"] = std::move(reader.messages);
  ask_for_verbosity(body["text"]["verbosity"], chat);
  if (!tools.offered.empty()) chat["tools"] = std::move(tools.offered);
  if (const RequestField choice = body["tool_choice"]) {
    chat["tool_choice"] = tools.read_choice(choice);
  }
  const std::string truncation = body["truncation"].string_or_empty();
  if (truncation == "auto") {
    drop_oldest_turns(chat, model);
  } else if (!truncation.empty() && truncation != "disabled") {
    body["truncation"].reject("must be auto or disabled");
  }
  return chat;
}

}  // namespace

Translation translate_response(const RequestField& given, const ServedModel& model) {
  const std::optional<Json> expanded = with_stored_items(given, model);
  const RequestField body = expanded ? RequestField(*expanded) : given;
  refuse_fields(body, {"conversation", "prompt"}, kNotStored);
  refuse_fields(body, {"background", "context_management", "moderation"});
  refuse_fields(body["background_options"], {"continuation_id"}, kNotStored);
  refuse_fields(body["prompt_cache_options"], {"prewarm"});
  refuse_fields(body["reasoning"]["experimental"], {"persistent"});
  refuse_unless(body["reasoning"]["mode"], "standard");

  Toolbox tools(body);
  Request request = read_chat_fields(body, chat_of_response(body, tools, model));
  constrain_to_format(body["text"]["format"], request);
  const std::vector<RequestField> extras = body["include"].items();
  if (std::ranges::count(extras, "message.output_text.logprobs", &RequestField::string) > 0) {
    request.logprobs = request.logprobs.value_or(0);
  } else if (request.logprobs == 0) {
    request.logprobs.reset();
  }
  auto reply = make_response_reply(body, request, std::move(tools.by_name), model);
  return {std::move(request), std::move(reply)};
}

}  // namespace lanner
