// OpenAI's /v1/chat/completions.

#include <set>

#include "api/request/chat.h"
#include "base/json.h"
#include "server/dialects.h"
#include "server/http_fields.h"
#include "server/openai/chunked_reply.h"

namespace lanner {
namespace {

std::set<std::string> custom_tool_names(const RequestField& body) {
  std::set<std::string> names;
  for (const RequestField& tool : body["tools"].items()) {
    if (tool["type"].string_or_empty() == "custom") names.insert(tool["custom"]["name"].string());
  }
  return names;
}

class ChatReply final : public ChunkedReply {
 public:
  ChatReply(const RequestField& body, const Request& request, const ServedModel& model)
      : ChunkedReply(body, "chatcmpl-",
                     body["stream"].flag(false) ? "chat.completion.chunk" : "chat.completion",
                     model.name),
        tokenizer_(model.text.tokenizer),
        with_logprobs_(request.logprobs.has_value()),
        older_functions_(uses_older_functions(body)),
        custom_tools_(custom_tool_names(body)),
        choices_(request.choices) {}

  void begin(std::span<const Stream> streams) override {
    add_to_envelope(ids_member("prompt_token_ids", streams[0].prompt()));
    for (int choice = 0; streamed() && choice < std::ssize(choices_); ++choice) {
      send_delta(choice, R"({"role":"assistant","content":""})");
    }
  }

  void add(Event event) override {
    if (event.kind == Event::Kind::OutputToken) {
      choices_[event.choice].tokens.push_back(event.token.token);
      if (with_logprobs_) append_logprob(tokenizer_, event.token, choices_[event.choice].logprobs);
    } else {
      streamed() ? stream(event) : gather(event);
    }
  }

 private:
  // What has not been sent yet.
  struct Unsent {
    std::string text, reasoning;
    std::vector<Token> tokens;
    std::string logprobs;         // entries of JSON
    std::vector<ToolCall> calls;  // in a stream, only a custom call that is still being written
    int last_call = 0;
    FinishReason reason = FinishReason::Stop;
  };

  void gather(const Event& event) {
    Unsent& choice = choices_[event.choice];
    switch (event.kind) {
      case Event::Kind::PromptToken:
      case Event::Kind::OutputToken: return;
      case Event::Kind::Text: choice.text += event.text; return;
      case Event::Kind::Reasoning: choice.reasoning += event.text; return;
      case Event::Kind::ToolCall:
        choice.last_call = event.call;
        return choice.calls.push_back({event.text});
      case Event::Kind::Arguments: choice.calls.back().arguments += event.text; return;
      case Event::Kind::Finish: choice.reason = event.reason; return;
    }
  }

  void stream(const Event& event) {
    Unsent& choice = choices_[event.choice];
    // A custom call's text is known only once its arguments are whole.
    if (!choice.calls.empty()) {
      if (event.kind == Event::Kind::Arguments) return gather(event);
      send_call(event.choice, choice.last_call, describe_call(choice.calls[0]));
      choice.calls.clear();
    }
    switch (event.kind) {
      case Event::Kind::PromptToken:
      case Event::Kind::OutputToken: return;
      case Event::Kind::Text:
        return send_delta(event.choice, str(R"({{"content":{}}})", dump_json(event.text)));
      case Event::Kind::Reasoning:
        return send_delta(event.choice, str(R"({{"reasoning":{0},"reasoning_content":{0}}})",
                                            dump_json(event.text)));
      case Event::Kind::ToolCall:
        if (custom_tools_.contains(event.text)) return gather(event);
        return send_call(event.choice, event.call, describe_call({event.text}));
      case Event::Kind::Arguments:
        return send_call(event.choice, event.call, {{"function", {{"arguments", event.text}}}});
      case Event::Kind::Finish: return send_delta(event.choice, "{}", finish_reason(event.reason));
    }
  }

  void send_call(int choice, int index, Json call) {
    if (older_functions_) {
      return send_delta(choice, str(R"({{"function_call":{}}})", dump_json(call["function"])));
    }
    call["index"] = index;
    send_delta(choice, str(R"({{"tool_calls":[{}]}})", dump_json(call)));
  }

  void send_delta(int choice, std::string_view delta, std::string_view finish_reason = "null") {
    const std::string entries = std::exchange(choices_[choice].logprobs, {});
    send_choice(str(R"({{"index":{},"delta":{},"logprobs":{},"finish_reason":{}{}}})", choice,
                    delta, entries.empty() ? "null" : R"({"content":[)" + entries + "]}",
                    finish_reason,
                    ids_member("token_ids", std::exchange(choices_[choice].tokens, {}))));
  }

  std::vector<std::string> take_choices() override {
    std::vector<std::string> whole;
    for (Unsent& unsent : choices_) {
      const Unsent choice = std::exchange(unsent, {});
      whole.push_back(str(R"({{"index":{},"message":{},"logprobs":{},"finish_reason":{}{}}})",
                          whole.size(), dump_json(message(choice)),
                          with_logprobs_ ? R"({"content":[)" + choice.logprobs + "]}" : "null",
                          finish_reason(choice.reason), ids_member("token_ids", choice.tokens)));
    }
    return whole;
  }

  std::string finish_reason(FinishReason reason) const {
    const bool older = older_functions_ && reason == FinishReason::ToolCalls;
    return dump_json(older ? "function_call" : finish_reason_name(reason));
  }

  Json describe_call(const ToolCall& call) const {
    const std::string id = new_id("call_");
    if (!custom_tools_.contains(call.name)) return function_call(id, call.name, call.arguments);
    return {{"id", id},
            {"type", "custom"},
            {"custom", {{"name", call.name}, {"input", custom_input(call.arguments)}}}};
  }

  Json message(const Unsent& choice) const {
    const bool only_calls = choice.text.empty() && !choice.calls.empty();
    Json message = {{"role", "assistant"}, {"content", only_calls ? Json() : Json(choice.text)}};
    // Clients read one spelling or the other.
    if (!choice.reasoning.empty()) {
      message["reasoning"] = choice.reasoning;
      message["reasoning_content"] = choice.reasoning;
    }
    for (const ToolCall& call : choice.calls) {
      if (older_functions_) {
        message["function_call"] = describe_call(call)["function"];
      } else {
        message["tool_calls"].push_back(describe_call(call));
      }
    }
    return message;
  }

  const Tokenizer& tokenizer_;
  bool with_logprobs_, older_functions_;
  std::set<std::string> custom_tools_;
  std::vector<Unsent> choices_;
};

}  // namespace

Translation translate_chat_completion(const RequestField& body, const ServedModel& model) {
  refuse_fields(body, {"audio", "moderation"});
  refuse_unless(body["modalities"], Json::array({"text"}));
  // Even an empty object asks for a search.
  if (const RequestField search = body["web_search_options"]) search.reject("is not supported");

  Request request = read_chat_fields(body, chat_of_chat_completion(body),
                                     {.allows_choices = true, .allows_token_ids = true});
  if (!body["logprobs"].flag(request.logprobs > 0)) request.logprobs.reset();
  auto reply = std::make_unique<ChatReply>(body, request, model);
  return {std::move(request), std::move(reply)};
}

}  // namespace lanner
