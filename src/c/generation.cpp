// Requests that generate, their streams and their events.

#include <algorithm>
#include <deque>

#include "api/request/chat.h"
#include "api/request/fields.h"
#include "api/request/images.h"
#include "api/request/reply_values.h"
#include "c/handles.h"
#include "engine/run/mailbox.h"

using namespace lanner;
using std::chrono::milliseconds;

struct lanner_event {
  const lanner_stream* stream = nullptr;
  Event event;
  std::string text;
  mutable std::string json;  // written when first asked for
};

struct lanner_stream {
  lanner_stream(const lanner_model& running_on, const Request& request)
      : model(running_on),
        stream(model.engine().submit(request)),
        with_logprobs(request.logprobs.has_value()),
        with_prompt_logprobs(request.prompt_logprobs.has_value()),
        completion{.choices = std::vector<Choice>(request.choices)} {}

  // LANNER_OK once `unread` has an event.
  lanner_status await(Clock::time_point deadline);
  Json describe(const ScoredToken& scored) const;
  std::string call_id(int choice, int call) const { return str("{}{}_{}", id, choice, call); }
  lanner_result result() const;

  const lanner_model model;
  Stream stream;
  const bool with_logprobs, with_prompt_logprobs;
  const std::string id = new_id("call_");
  Completion completion;  // the unread events are in it too
  std::deque<Event> unread;
  lanner_event current;
};

namespace {

constexpr int kCancelCheckMs = 50;

Request read_request(const lanner_params& params, const Engine& engine) {
  std::vector<std::string_view> names = {"adapter"};
  for (const FieldSpec& field : request_fields()) names.push_back(field.name);
  const RequestField fields = params.read(names);
  Request request = read_request_fields(fields);
  if (fields["adapter"]) request.adapter = fields["adapter"].string();
  if (fields["messages"]) {
    if (fields["prompt"]) fail<InvalidRequest>("give a prompt or messages, not both");
    request.chat = std::make_shared<const Json>(chat_of_chat_completion(fields));
    return request;
  }
  request.prompt = read_prompt(fields, engine.text().tokenizer, engine.context());
  for (const FieldSpec& field : request_fields()) {
    if (field.group != FieldGroup::Chat || !fields[field.name]) continue;
    fields[field.name].reject("is for messages, not for a raw prompt");
  }
  return request;
}

lanner_stream submit(const lanner_model* model, const lanner_params* params) {
  const Engine& engine = required(model, "model")->engine();
  Request request = read_request(*required(params, "request"), engine);
  take_images(request, engine.text(), {.attached = params->images});
  return {*model, request};
}

Clock::time_point deadline_of(int timeout_ms) {
  return deadline_after(timeout_ms < 0 ? milliseconds::max() : milliseconds(timeout_ms));
}

struct PublicKind {
  int number;
  std::string_view name;
};

PublicKind public_kind(Event::Kind kind) {
  switch (kind) {
    case Event::Kind::Text: return {LANNER_EVENT_TEXT, "text"};
    case Event::Kind::Reasoning: return {LANNER_EVENT_REASONING, "reasoning"};
    case Event::Kind::ToolCall: return {LANNER_EVENT_TOOL_CALL, "tool_call"};
    case Event::Kind::Arguments: return {LANNER_EVENT_ARGUMENTS, "arguments"};
    case Event::Kind::OutputToken: return {LANNER_EVENT_TOKEN, "token"};
    case Event::Kind::PromptToken: return {LANNER_EVENT_PROMPT_TOKEN, "prompt_token"};
    case Event::Kind::Finish: return {LANNER_EVENT_FINISH, "finish"};
  }
  return {};
}

const lanner_event* advance(lanner_stream& stream) {
  Event& event = stream.unread.front();
  std::string text = event.kind == Event::Kind::Finish
                         ? std::string(finish_reason_name(event.reason))
                         : std::move(event.text);
  stream.current = {.stream = &stream, .event = std::move(event), .text = std::move(text)};
  stream.unread.pop_front();
  return &stream.current;
}

std::string event_json(const lanner_event& handle) {
  const auto& [stream, event, text, unused] = handle;
  Json json = {{"kind", public_kind(event.kind).name}, {"choice", event.choice}, {"text", text}};
  if (event.kind == Event::Kind::ToolCall || event.kind == Event::Kind::Arguments) {
    json["call_id"] = stream->call_id(event.choice, event.call);
  }
  if (lanner_event_token(&handle) >= 0) {
    json["token"] = event.token.token;
    if (stream->with_logprobs || event.kind == Event::Kind::PromptToken) {
      json["logprob"] = stream->describe(event.token);
    }
  }
  return dump_json(json);
}

}  // namespace

lanner_status lanner_stream::await(Clock::time_point deadline) {
  model.engine();  // throws in a forked child
  while (unread.empty()) {
    if (stream.finished()) return LANNER_ENDED;
    for (Event& event : stream.poll(std::chrono::ceil<milliseconds>(deadline - Clock::now()))) {
      completion.add(event);
      unread.push_back(std::move(event));
    }
    if (unread.empty() && Clock::now() >= deadline) return LANNER_TIMED_OUT;
  }
  return LANNER_OK;
}

Json lanner_stream::describe(const ScoredToken& scored) const {
  const Tokenizer& tokenizer = model.shared_engine->text().tokenizer;
  const auto entry = [&](Token token, float logprob) {
    return Json{
        {"token", token}, {"text", tokenizer.bytes(token)}, {"logprob", finite_logprob(logprob)}};
  };
  Json json = entry(scored.token, scored.logprob);
  Json& top = json["top"] = Json::array();
  for (const auto [token, logprob] : scored.top) top.push_back(entry(token, logprob));
  return json;
}

lanner_result lanner_stream::result() const {
  const auto describe_all = [&](const std::vector<ScoredToken>& tokens, bool asked_for) {
    if (!asked_for) return Json();
    Json list = Json::array();
    for (const ScoredToken& scored : tokens) list.push_back(describe(scored));
    return list;
  };
  lanner_result result{.text = completion.choices[0].text};
  Json choices = Json::array();
  for (int index = 0; const Choice& choice : completion.choices) {
    std::vector<Token> tokens;
    for (const ScoredToken& scored : choice.tokens) tokens.push_back(scored.token);
    Json calls = Json::array();
    for (const ToolCall& call : choice.tool_calls) {
      calls.push_back({{"id", call_id(index, static_cast<int>(calls.size()))},
                       {"name", call.name},
                       {"arguments", call.arguments}});
    }
    choices.push_back({{"text", choice.text},
                       {"reasoning", choice.reasoning},
                       {"tool_calls", std::move(calls)},
                       {"tokens", tokens},
                       {"logprobs", describe_all(choice.tokens, with_logprobs)},
                       {"finish_reason", finish_reason_name(choice.reason)},
                       {"stop_string", choice.stop_string}});
    if (index++ == 0) result.tokens = std::move(tokens);
  }
  const Usage usage = stream.usage();
  result.json =
      dump_json({{"choices", std::move(choices)},
                 {"prompt_tokens", std::vector(stream.prompt().begin(), stream.prompt().end())},
                 {"prompt_logprobs", describe_all(completion.prompt, with_prompt_logprobs)},
                 {"usage",
                  {{"prompt_tokens", usage.prompt_tokens},
                   {"cached_tokens", usage.cached_tokens},
                   {"output_tokens", usage.output_tokens},
                   {"reasoning_tokens", usage.reasoning_tokens},
                   {"drafted_tokens", usage.drafted_tokens},
                   {"accepted_tokens", usage.accepted_tokens},
                   {"seconds_to_first_token", usage.seconds_to_first_token},
                   {"seconds_to_last_token", usage.seconds_to_last_token}}}});
  return result;
}

lanner_status lanner_generate(lanner_model* model, const lanner_params* request,
                              lanner_callback callback, void* user_data, lanner_result** result) {
  if (result) *result = nullptr;
  return guarded([&] {
    lanner_stream stream = submit(model, request);
    for (lanner_status status;
         (status = stream.await(deadline_of(kCancelCheckMs))) != LANNER_ENDED;) {
      request->check_cancelled();
      if (status == LANNER_TIMED_OUT) continue;
      const lanner_event* event = advance(stream);
      if (callback && callback(event, user_data) != 0) fail<Cancelled>("the callback cancelled");
    }
    if (result) *result = new lanner_result(stream.result());
    return LANNER_OK;
  });
}

lanner_status lanner_submit(lanner_model* model, const lanner_params* request,
                            lanner_stream** stream) {
  return create(stream, [&] { return submit(model, request); });
}

lanner_status lanner_stream_next(lanner_stream* stream, int timeout_ms,
                                 const lanner_event** event) {
  return guarded([&] {
    *required(event, "the output pointer") = nullptr;
    const lanner_status status = required(stream, "stream")->await(deadline_of(timeout_ms));
    if (status == LANNER_OK) *event = advance(*stream);
    return status;
  });
}

lanner_status lanner_stream_result(lanner_stream* stream, int timeout_ms, lanner_result** result) {
  return guarded([&] {
    *required(result, "the output pointer") = nullptr;
    const Clock::time_point deadline = deadline_of(timeout_ms);
    while (required(stream, "stream")->await(deadline) != LANNER_ENDED) {
      stream->unread.clear();
      if (!stream->stream.finished() && Clock::now() >= deadline) return LANNER_TIMED_OUT;
    }
    *result = new lanner_result(stream->result());
    return LANNER_OK;
  });
}

void lanner_stream_cancel(lanner_stream* stream) {
  if (!stream || stream->model.forked()) return;
  guarded([&] {
    stream->stream.cancel();
    return LANNER_OK;
  });
}

void lanner_stream_free(lanner_stream* stream) {
  if (stream && !stream->model.forked()) delete stream;
}

int lanner_event_kind(const lanner_event* event) {
  return event ? public_kind(event->event.kind).number : 0;
}

int lanner_event_choice(const lanner_event* event) { return event ? event->event.choice : 0; }

const char* lanner_event_text(const lanner_event* event, size_t* size) {
  store_size(size, event ? event->text.size() : 0);
  return event ? event->text.c_str() : "";
}

int32_t lanner_event_token(const lanner_event* event) {
  const int kind = lanner_event_kind(event);
  const bool is_token = kind == LANNER_EVENT_TOKEN || kind == LANNER_EVENT_PROMPT_TOKEN;
  return is_token ? event->event.token.token : -1;
}

const char* lanner_event_json(const lanner_event* event) {
  const lanner_status status = guarded([&] {
    if (required(event, "event")->json.empty()) event->json = event_json(*event);
    return LANNER_OK;
  });
  return status == LANNER_OK ? event->json.c_str() : nullptr;
}
