// Ollama's /api/chat and /api/generate. Their messages become those of a chat completion.

#include <algorithm>
#include <deque>

#include "api/request/chat.h"
#include "api/request/constraints.h"
#include "api/request/content.h"
#include "api/request/fields.h"
#include "base/json.h"
#include "engine/run/prompt_length.h"
#include "server/history.h"
#include "server/http_fields.h"
#include "server/ollama/ollama.h"
#include "server/ollama/ollama_reply.h"
#include "server/routes/fill_in.h"

namespace lanner {
namespace {

// Images are bare base64, and come before the text.
Json content_with_images(const RequestField& text, const RequestField& images) {
  Json parts = Json::array();
  for (const RequestField& image : images.items()) {
    const std::string& url = image.string();
    parts.push_back({{"type", "image_url"}, {"image_url", {{"url", url}}}});
  }
  if (parts.empty()) return text.string_or_empty();
  if (!text.string_or_empty().empty()) parts.push_back(text_part(text.string()));
  return parts;
}

// Calls need have no ids here. A result then answers the first open call of its tool.
class OllamaHistory {
 public:
  void add(const RequestField& given) {
    Json message = {{"role", given["role"].required().string()},
                    {"content", content_with_images(given["content"], given["images"])}};
    if (const std::string thinking = given["thinking"].string_or_empty(); !thinking.empty()) {
      message["reasoning_content"] = thinking;
    }
    if (message["role"] == "tool") {
      answer_call(given, message);
    } else {
      open_calls_.clear();
    }
    for (const RequestField& call : given["tool_calls"].items()) {
      const std::string name = call["function"]["name"].required().string();
      const RequestField arguments = call["function"]["arguments"];
      const std::string id = call["id"] ? call["id"].string() : str("call{:05}", ++calls_);
      message["tool_calls"].push_back(function_call(id, name,
                                                    !arguments ? "{}"
                                                    : arguments.is_string()
                                                        ? arguments.string()
                                                        : dump_json(arguments.json())));
      open_calls_.push_back({id, name});
    }
    messages.push_back(std::move(message));
  }

  Json messages = Json::array();

 private:
  struct OpenCall {
    std::string id, name;
  };

  void answer_call(const RequestField& given, Json& message) {
    const std::string id = given["tool_call_id"].string_or_empty();
    const std::string name = given["tool_name"].string_or_empty();
    if (!name.empty()) message["name"] = name;
    // Results nearly always come in order, and a long list must not be searched for each.
    const auto near = open_calls_.begin() + std::min<ptrdiff_t>(std::ssize(open_calls_), 256);
    auto call = std::find_if(open_calls_.begin(), near, [&](const OpenCall& open) {
      return id.empty() ? open.name == name : open.id == id;
    });
    if (call == near) call = open_calls_.begin();
    message["tool_call_id"] = call == open_calls_.end() ? id : call->id;
    if (call != open_calls_.end()) open_calls_.erase(call);
  }

  std::deque<OpenCall> open_calls_;
  int calls_ = 0;
};

Request read_ollama_fields(const RequestField& body) {
  const RequestField options = body["options"];
  Request request = read_http_fields(options);
  refuse_unless(request_field("n").find_in(options), 1);
  // -1 is no limit, and -2 fills the context.
  if (const int most = options["num_predict"].limit(-2).value_or(-1); most > 0) {
    request.max_tokens = most;
  }
  if (body["logprobs"].flag(false)) {
    request.logprobs = 0;
    request_field("top_logprobs").read(body["top_logprobs"], request);
  }
  const RequestField format = body["format"];
  if (format.json() == "json") {
    constrain_to_format(RequestField(Json{{"type", "json_object"}}, "format"), request);
  } else if (format.is_string() && !format.string().empty()) {
    format.reject("must be \"json\", or a JSON schema");
  } else if (!format.is_string()) {
    constrain_to_schema(format, request);
  }
  return request;
}

Json chat_for_ollama(Json messages, const RequestField& body, const ServedModel& model) {
  // A last message of the assistant's is the start of its answer.
  const bool continues = !messages.empty() &&
                         RequestField(messages.back())["role"].json() == "assistant" &&
                         !messages.back().contains("tool_calls");
  Json completion = {{"messages", std::move(messages)},
                     {"tools", body["tools"].json()},
                     {"reasoning_effort", body["reasoning_effort"].json()}};
  if (continues)
    completion.update({{"add_generation_prompt", false}, {"continue_final_message", true}});
  if (const RequestField think = body["think"]; think.is_string()) {
    completion["reasoning_effort"] = think.json();
  } else if (think) {
    completion["enable_thinking"] = think.flag(false);
  }
  Json chat = chat_of_chat_completion(RequestField(completion));
  // One who asks for a longer context than there is should hear that it is full.
  const bool wants_more = body["options"]["num_ctx"].limit(-1).value_or(0) > model.context;
  if (body["truncate"].flag(!wants_more)) drop_oldest_turns(chat, model);
  return chat;
}

}  // namespace

Translation translate_ollama_chat(const RequestField& body, const ServedModel& model) {
  Request request = read_ollama_fields(body);
  OllamaHistory history;
  for (const RequestField& message : body["messages"].required().items()) history.add(message);
  request.chat =
      std::make_shared<const Json>(chat_for_ollama(std::move(history.messages), body, model));
  auto reply = make_ollama_chat_reply(body, request, model);
  return {std::move(request), std::move(reply)};
}

Translation translate_ollama_generate(const RequestField& body, const ServedModel& model) {
  refuse_fields(body, {"template"}, "is not supported; send the whole prompt with raw: true");
  refuse_fields(body, {"messages", "tools"}, "is for /api/chat");
  Request request = read_ollama_fields(body);
  const std::string prompt = body["prompt"].string_or_empty();
  const std::string suffix = body["suffix"].string_or_empty();
  Json messages;
  if (!suffix.empty() || body["raw"].flag(false) || model.text.chat_template.source().empty()) {
    refuse_fields(
        body, {"system", "context", "images"},
        "needs a prompt that is not raw, has no suffix, and goes through a chat template");
    request.prompt =
        suffix.empty()
            ? encode_prompt(model.text.tokenizer, prompt, model.context, {.add_special = true})
            : fill_in_prompt({prompt, suffix}, body["suffix"], model, request);
  } else {
    messages = read_ollama_context(body["context"]);
    if (const std::string system = body["system"].string_or_empty(); !system.empty()) {
      if (!messages.empty() && RequestField(messages[0])["role"].json() == "system")
        messages.erase(0);
      messages.insert(messages.begin(), Json{{"role", "system"}, {"content", system}});
    }
    Json asked = messages;
    asked.push_back(
        {{"role", "user"}, {"content", content_with_images(body["prompt"], body["images"])}});
    request.chat = std::make_shared<const Json>(chat_for_ollama(std::move(asked), body, model));
    messages.push_back({{"role", "user"}, {"content", prompt}});
  }
  auto reply = make_ollama_generate_reply(body, request, model, std::move(messages));
  return {std::move(request), std::move(reply)};
}

}  // namespace lanner
