#include "server/ollama/ollama_reply.h"

#include <algorithm>

#include "api/request/fields.h"
#include "base/json.h"

namespace lanner {
namespace {

// A client only hands `context` back. Ollama's is tokens. This one is the messages as JSON, three
// bytes to a number after a version, so that the next turn goes through the chat template too.
constexpr Token kContextVersion = 1;
constexpr int kBytesInNumber = 3;

std::vector<Token> context_of_messages(const Json& messages) {
  std::string text = dump_json(messages);
  text.append(kBytesInNumber - text.size() % kBytesInNumber, ' ');
  std::vector<Token> numbers = {kContextVersion};
  for (size_t i = 0; i < text.size(); ++i) {
    if (i % kBytesInNumber == 0) numbers.push_back(0);
    numbers.back() = numbers.back() << 8 | static_cast<uint8_t>(text[i]);
  }
  return numbers;
}

class OllamaReply final : public Reply {
 public:
  OllamaReply(const RequestField& body, const Request& request, const ServedModel& model,
              bool is_chat, Json messages)
      : Reply(body["stream"].flag(true)),
        tokenizer_(model.text.tokenizer),
        model_(model.name),
        load_seconds_(model.load_seconds),
        is_chat_(is_chat),
        with_logprobs_(request.logprobs.has_value()),
        messages_(std::move(messages)) {}

  std::string_view stream_type() const override { return "application/x-ndjson"; }

  void begin(std::span<const Stream>) override {}

  void add(Event event) override {
    if (event.kind != Event::Kind::OutputToken && event.kind != Event::Kind::Arguments)
      close_call();
    switch (event.kind) {
      case Event::Kind::PromptToken: return;
      case Event::Kind::OutputToken:
        if (with_logprobs_) append_logprob(tokenizer_, event.token, logprobs_);
        return;
      case Event::Kind::Text:
        text_ += event.text;
        if (!messages_.is_null()) answer_ += event.text;
        break;
      case Event::Kind::Reasoning: thinking_ += event.text; break;
      case Event::Kind::ToolCall: open_call_ = {event.text}; break;
      case Event::Kind::Arguments: open_call_->arguments += event.text; return;
      case Event::Kind::Finish: is_cut_short_ = event.reason == FinishReason::Length; break;
    }
    if (streamed() && !(text_.empty() && thinking_.empty() && calls_.empty())) write_unsent({});
  }

  void end(const Usage& usage) override {
    const double first = usage.seconds_to_first_token;
    const double last = std::max(usage.seconds_to_last_token, first);
    // Clients divide by the durations.
    Json totals = {{"done", true},
                   {"done_reason", is_cut_short_ ? "length" : "stop"},
                   {"total_duration", nanoseconds_of(load_seconds_ + last)},
                   {"load_duration", nanoseconds_of(load_seconds_)},
                   {"prompt_eval_count", usage.prompt_tokens},
                   {"prompt_eval_duration", std::max<int64_t>(nanoseconds_of(first), 1)},
                   {"eval_count", usage.output_tokens},
                   {"eval_duration", std::max<int64_t>(nanoseconds_of(last - first), 1)}};
    if (!messages_.is_null()) {
      messages_.push_back({{"role", "assistant"}, {"content", answer_}});
      totals["context"] = context_of_messages(messages_);
    }
    write_unsent(totals);
  }

  // Clients parse every line, so it is a piece with no text.
  void keep_alive() override { write_unsent({}); }
  void fail(const ApiError& error) override { write(error.body(ErrorShape::Ollama) + '\n'); }

 private:
  // Arguments are an object here, so a call goes out whole. One that was cut off is left out.
  void close_call() {
    if (!open_call_) return;
    const ToolCall call = *std::exchange(open_call_, std::nullopt);
    try {
      const Json arguments = parse_json(call.arguments.empty() ? "{}" : call.arguments, "");
      if (!arguments.is_object()) return;
      calls_.push_back(
          {{"id", new_id("call_")},
           {"function",
            {{"index", closed_calls_++}, {"name", call.name}, {"arguments", arguments}}}});
    } catch (const InvalidRequest&) {
      return;
    }
  }

  void write_unsent(const Json& more) {
    Json line = {{"model", model_}, {"created_at", iso_time(unix_time())}};
    Json& said = is_chat_ ? line["message"] = {{"role", "assistant"}} : line;
    said[is_chat_ ? "content" : "response"] = std::exchange(text_, {});
    if (!thinking_.empty()) said["thinking"] = std::exchange(thinking_, {});
    if (!calls_.empty()) said["tool_calls"] = std::exchange(calls_, {});
    line["done"] = false;
    if (!more.is_null()) line.update(more);
    const std::string logprobs = std::exchange(logprobs_, {});
    write((logprobs.empty() ? dump_json(line) : with_list(line, "logprobs", logprobs)) + '\n');
  }

  const Tokenizer& tokenizer_;
  const std::string model_;
  const double load_seconds_;
  const bool is_chat_, with_logprobs_;
  Json messages_;  // null unless the reply has a context
  std::string answer_;
  std::optional<ToolCall> open_call_;
  int closed_calls_ = 0;
  bool is_cut_short_ = false;

  // What has not been sent yet.
  std::string text_, thinking_, logprobs_;
  Json calls_;
};

}  // namespace

std::unique_ptr<Reply> make_ollama_chat_reply(const RequestField& body, const Request& request,
                                              const ServedModel& model) {
  return std::make_unique<OllamaReply>(body, request, model, /*is_chat=*/true, Json());
}

std::unique_ptr<Reply> make_ollama_generate_reply(const RequestField& body, const Request& request,
                                                  const ServedModel& model, Json messages) {
  return std::make_unique<OllamaReply>(body, request, model, /*is_chat=*/false,
                                       std::move(messages));
}

Json read_ollama_context(const RequestField& context) {
  const std::vector<Token> numbers = read_tokens(context);
  if (numbers.empty()) return Json::array();
  std::string text;
  for (const Token number : std::span(numbers).subspan(1)) {
    for (int byte = kBytesInNumber; byte-- > 0;) text += static_cast<char>(number >> 8 * byte);
  }
  if (numbers[0] == kContextVersion && text.starts_with('[') && Json::accept(text)) {
    return parse_json(text, context.name());
  }
  context.reject("is not one that this server returned");
}

}  // namespace lanner
