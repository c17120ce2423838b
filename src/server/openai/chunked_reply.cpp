#include "server/openai/chunked_reply.h"

#include "base/json.h"

namespace lanner {

ChunkedReply::ChunkedReply(const RequestField& body, std::string_view id_prefix,
                           std::string_view object, const std::string& model)
    : Reply(body["stream"].flag(false)),
      include_usage_(body["stream_options"]["include_usage"].flag(false)),
      with_token_ids_(body["return_token_ids"].flag(false)),
      opening_(str(R"({{"id":"{}","object":"{}","created":{},"model":{},"choices":)",
                   new_id(id_prefix), object, unix_time(), dump_json(model))) {}

void ChunkedReply::send_choice(std::string_view choice) {
  send(str("{}[{}]{}{}}}", opening_, choice, std::exchange(more_members_, {}),
           include_usage_ ? R"(,"usage":null)" : ""));
}

std::string ChunkedReply::ids_member(std::string_view key, std::span<const Token> tokens) const {
  if (!with_token_ids_) return "";
  std::string items;
  for (const Token token : tokens) append_item(std::to_string(token), items);
  return str(R"(,"{}":[{}])", key, items);
}

void ChunkedReply::end(const Usage& usage) {
  if (!streamed()) return set_body(envelope(take_choices(), usage));
  if (include_usage_) send(envelope({}, usage));
  send("[DONE]");
}

std::string ChunkedReply::envelope(std::vector<std::string> choices, const Usage& usage) const {
  const Json counts = {
      {"prompt_tokens", usage.prompt_tokens},
      {"completion_tokens", usage.output_tokens},
      {"total_tokens", usage.prompt_tokens + usage.output_tokens},
      {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}},
      {"completion_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}}};
  const std::string closing = str(R"(]{},"usage":{}}})", more_members_, dump_json(counts));
  // With logprobs the body can be large, so it is allocated once.
  size_t size = opening_.size() + 1 + closing.size();
  for (const std::string& choice : choices) size += choice.size() + 1;
  std::string body;
  body.reserve(size);
  body.append(opening_).append("[");
  for (std::string& choice : choices) {
    body.append(&choice == choices.data() ? "" : ",").append(std::exchange(choice, {}));
  }
  body += closing;
  return body;
}

}  // namespace lanner
