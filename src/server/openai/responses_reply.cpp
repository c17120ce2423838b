#include "server/openai/responses_reply.h"

#include "api/request/chat.h"
#include "base/json.h"
#include "server/openai/stored_responses.h"

namespace lanner {
namespace {

struct ItemKind {
  const char *type, *id_prefix;
  const char* events;  // what the names of its delta and done events start with, if it has any
  const char* field;   // where its done event has the whole text
  const char* part;    // the type of the content part that holds that text; calls have none
};
constexpr ItemKind kMessage = {"message", "msg_", "response.output_text", "text", "output_text"};
constexpr ItemKind kReasoning = {"reasoning", "rs_", "response.reasoning_text", "text",
                                 "reasoning_text"};
constexpr ItemKind kFunctionCall = {"function_call", "fc_", "response.function_call_arguments",
                                    "arguments", nullptr};
constexpr ItemKind kCustomCall = {"custom_tool_call", "ctc_", "response.custom_tool_call_input",
                                  "input", nullptr};
constexpr ItemKind kSearchCall = {"tool_search_call", "tsc_", nullptr, "arguments", nullptr};

Json empty_response(const RequestField& body, const std::string& model) {
  Json response = {{"id", new_id("resp_")},
                   {"object", "response"},
                   {"created_at", unix_time()},
                   {"model", model},
                   {"status", "in_progress"},
                   {"error", nullptr},
                   {"incomplete_details", nullptr},
                   {"usage", nullptr},
                   {"store", false},
                   {"parallel_tool_calls", true},
                   {"tool_choice", "auto"},
                   {"tools", Json::array()}};
  for (const char* echoed : {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls",
                             "previous_response_id", "reasoning", "temperature", "text",
                             "tool_choice", "tools", "top_p", "truncation"}) {
    if (const RequestField field = body[echoed]) response[echoed] = field.json();
  }
  return response;
}

Json responses_usage(const Usage& usage) {
  return {
      {"input_tokens", usage.prompt_tokens},
      {"input_tokens_details", {{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", 0}}},
      {"output_tokens", usage.output_tokens},
      {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
      {"total_tokens", usage.prompt_tokens + usage.output_tokens}};
}

// A tool search has its arguments as JSON, or as text if they were cut off.
Json search_arguments(const std::string& arguments) {
  try {
    return parse_json(arguments, "arguments");
  } catch (const InvalidRequest&) {
    return arguments;
  }
}

class ResponseReply final : public Reply {
 public:
  ResponseReply(const RequestField& body, const Request& request, ClientTools tools,
                const ServedModel& model)
      : Reply(body["stream"].flag(false)),
        tokenizer_(model.text.tokenizer),
        tools_(std::move(tools)),
        with_logprobs_(request.logprobs.has_value()),
        response_(empty_response(body, model.name)),
        store_(model.responses),
        stored_(start_to_store(body, model)) {
    response_["store"] = stored_.has_value();
  }

  void begin(std::span<const Stream>) override {
    send_response("response.created");
    send_response("response.in_progress");
  }

  void add(Event event) override {
    switch (event.kind) {
      case Event::Kind::PromptToken: return;
      case Event::Kind::OutputToken:
        if (with_logprobs_) append_logprob(tokenizer_, event.token, new_logprobs_);
        return;
      case Event::Kind::Text:
        if (open_ != &kMessage) open(kMessage, {{"role", "assistant"}});
        return extend(event.text);
      case Event::Kind::Reasoning:
        if (open_ != &kReasoning) open(kReasoning, {{"summary", Json::array()}});
        return extend(event.text);
      case Event::Kind::ToolCall: return open_call(event.text);
      case Event::Kind::Arguments: return extend(event.text);
      case Event::Kind::Finish: cut_short_ = event.reason == FinishReason::Length; return;
    }
  }

  // A response that was cut short also ends with response.completed, and says so in its status:
  // the SDK and Codex both take a stream without that event for a broken one.
  void end(const Usage& usage) override {
    const char* status = cut_short_ ? "incomplete" : "completed";
    close(status);
    response_["status"] = status;
    if (cut_short_) response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
    response_["usage"] = responses_usage(usage);
    if (stored_) store();
    streamed() ? send_response("response.completed") : set_body(response_json());
  }

  // Codex counts only events as signs of life, not comments.
  void keep_alive() override { send_response("response.in_progress"); }

  void fail(const ApiError& error) override {
    response_["status"] = "failed";
    response_["error"] = {{"code", error.status < 500 ? "invalid_prompt" : "server_error"},
                          {"message", error.what()}};
    send_response("response.failed");
  }

 private:
  // Before the client hears of the end, since its next request may follow at once.
  void store() {
    response_["store"] = store_.takes(stored_->input.size() + output_.size());
    if (response_["store"] == false) return;
    stored_->id = response_["id"];
    stored_->response = response_json();
    store_.add(std::move(*stored_));
  }

  // `fields` are the members of a JSON object, without its braces.
  void send_event(std::string_view type, std::string_view fields) {
    send(type, str(R"({{"type":"{}","sequence_number":{},{}}})", type, sequence_number_++, fields));
  }

  std::string response_json() const { return with_list(response_, "output", output_); }

  void send_response(std::string_view type) {
    if (streamed()) send_event(type, R"("response":)" + response_json());
  }

  void send_item(std::string_view type, std::string_view item) {
    if (streamed()) send_event(type, str(R"("output_index":{},"item":{})", closed_items_, item));
  }

  void send_part(std::string_view type, std::string_view part) {
    if (streamed()) send_event(type, str(R"({},"part":{})", place_, part));
  }

  void send_text(std::string_view stage, const char* field, const std::string& text,
                 const std::string& logprobs) {
    if (!streamed() || !open_->events) return;
    std::string fields = str(R"({},"{}":{})", place_, field, dump_json(text));
    if (open_ == &kMessage) fields += str(R"(,"logprobs":[{}])", logprobs);
    if (open_ == &kFunctionCall && stage == "done") {
      fields += R"(,"name":)" + dump_json(item_["name"]);
    }
    send_event(str("{}.{}", open_->events, stage), fields);
  }

  std::string content_part() const {
    Json part = {{"type", open_->part}, {"text", text_}};
    if (open_ != &kMessage) return dump_json(part);
    part["annotations"] = Json::array();
    return with_list(part, "logprobs", logprobs_);
  }

  void open_call(const std::string& name) {
    const auto known = tools_.find(name);
    const ClientTool tool = known != tools_.end() ? known->second : ClientTool{name};
    Json fields = {{"call_id", new_id("call_")}};
    if (tool.kind == ClientTool::Kind::ToolSearch) {
      fields.update({{"execution", "client"}, {"arguments", Json::object()}});
      return open(kSearchCall, fields);
    }
    const ItemKind& kind = tool.kind == ClientTool::Kind::Custom ? kCustomCall : kFunctionCall;
    fields.update({{"name", tool.name}, {kind.field, ""}});
    if (!tool.tool_namespace.empty()) fields["namespace"] = tool.tool_namespace;
    open(kind, fields);
  }

  void open(const ItemKind& kind, const Json& fields) {
    close("completed");
    open_ = &kind;
    const std::string id = new_id(kind.id_prefix);
    if (stored_) stored_->output_ids.push_back(id);
    item_ = {{"id", id}, {"type", kind.type}, {"status", "in_progress"}};
    item_.update(fields);
    place_ = str(R"("item_id":"{}","output_index":{}{})", id, closed_items_,
                 kind.part ? R"(,"content_index":0)" : "");
    send_item("response.output_item.added",
              kind.part ? with_list(item_, "content", "") : dump_json(item_));
    if (kind.part) send_part("response.content_part.added", content_part());
  }

  void extend(const std::string& text) {
    text_ += text;
    if (open_ != &kCustomCall) send_text("delta", "delta", text, new_logprobs_);
    if (open_ == &kMessage && !new_logprobs_.empty()) append_item(new_logprobs_, logprobs_);
    new_logprobs_.clear();
  }

  void close(const char* status) {
    if (!open_) return;
    if (open_ == &kCustomCall) {
      text_ = custom_input(text_);
      send_text("delta", "delta", text_, "");
    }
    send_text("done", open_->field, text_, logprobs_);
    item_["status"] = status;
    std::string item;
    if (open_->part) {
      const std::string part = content_part();
      send_part("response.content_part.done", part);
      item = with_list(item_, "content", part);
    } else {
      item_[open_->field] = open_ == &kSearchCall ? search_arguments(text_) : Json(text_);
      item = dump_json(item_);
    }
    send_item("response.output_item.done", item);
    append_item(item, output_);
    ++closed_items_;
    open_ = nullptr;
    text_.clear();
    logprobs_ = std::string();
  }

  const Tokenizer& tokenizer_;
  ClientTools tools_;
  bool with_logprobs_, cut_short_ = false;
  Json response_;       // all but its output
  std::string output_;  // the JSON of the closed items
  int closed_items_ = 0, sequence_number_ = 0;
  ResponseStore& store_;
  std::optional<StoredResponse> stored_;

  // The item that is being written, without its content.
  const ItemKind* open_ = nullptr;
  Json item_;
  std::string place_, text_;
  std::string logprobs_, new_logprobs_;  // the items of JSON lists
};

}  // namespace

std::unique_ptr<Reply> make_response_reply(const RequestField& body, const Request& request,
                                           ClientTools tools, const ServedModel& model) {
  return std::make_unique<ResponseReply>(body, request, std::move(tools), model);
}

}  // namespace lanner
