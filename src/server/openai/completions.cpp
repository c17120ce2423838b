// OpenAI's /v1/completions: raw prompts, alone or in a batch, and the scores of their tokens.

#include <algorithm>

#include "api/request/fields.h"
#include "base/json.h"
#include "engine/run/prompt_length.h"
#include "server/dialects.h"
#include "server/http_fields.h"
#include "server/openai/chunked_reply.h"
#include "server/routes/fill_in.h"
#include "text/tokenizer/output/detokenizer.h"
#include "text/tokenizer/utf8.h"

namespace lanner {
namespace {

constexpr int kDefaultMaxTokens = 16;
constexpr size_t kMaxSequences = 1024;        // prompts times n
constexpr size_t kMaxScoredTokens = 1 << 20;  // of prompts, times n

struct Prompt {
  std::vector<Token> tokens;
  std::optional<std::string> text;  // if it came as one
  std::vector<ScoredToken> scored;  // from the second token on
};

// Offsets count characters, as Python's do.
int64_t count_characters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

// Tokens are keys of `top_logprobs`, so parts of characters must not all become U+FFFD.
std::string token_name(const Tokenizer& tokenizer, Token token) {
  const std::string_view bytes = tokenizer.bytes(token);
  if (valid_utf8_prefix(bytes) == bytes.size()) return std::string(bytes);
  std::string name = "bytes:";
  for (const unsigned char byte : bytes) name += str("\\x{:02x}", byte);
  return name;
}

// What one choice has gathered since it was last sent.
class PendingChoice {
 public:
  PendingChoice(const Tokenizer& tokenizer, bool with_logprobs)
      : tokenizer_(&tokenizer), with_logprobs_(with_logprobs), output_(tokenizer) {}

  void add_prompt(const Prompt& prompt) {
    const DecodeOptions spelled_out = {.keep_special = true, .starts_text = true};
    text_ = prompt.text ? *prompt.text : tokenizer_->decode(prompt.tokens, spelled_out);
    if (!with_logprobs_) return;
    const int64_t characters = count_characters(text_);
    Detokenizer pieces(*tokenizer_, spelled_out);
    for (size_t i = 0; i < prompt.tokens.size(); ++i) {
      const Token token = prompt.tokens[i];
      add_entry(token, i > 0 ? &prompt.scored.at(i - 1) : nullptr);
      const bool added_bos =
          i == 0 && tokenizer_->is_special(token) && !text_.starts_with(tokenizer_->bytes(token));
      if (!added_bos)
        offset_ = std::min(offset_ + count_characters(pieces.push(token)), characters);
    }
    offset_ = characters;
  }

  void add_output(const ScoredToken& scored) {
    tokens.push_back(scored.token);
    if (!with_logprobs_) return;
    add_entry(scored.token, &scored);
    offset_ += count_characters(output_.push(scored.token));
  }

  void add_text(const std::string& text) { text_ += text; }
  void finish(FinishReason reason) { reason_ = dump_json(finish_reason_name(reason)); }

  // `more_members` each follow a comma.
  std::string take(int index, std::string_view more_members) {
    std::string logprobs = "null";
    if (with_logprobs_) {
      logprobs =
          str(R"({{"tokens":[{}],"token_logprobs":[{}],"top_logprobs":[{}],"text_offset":[{}]}})",
              std::exchange(names_, {}), std::exchange(logprobs_, {}), std::exchange(tops_, {}),
              std::exchange(offsets_, {}));
    }
    return str(R"({{"index":{},"text":{},"logprobs":{},"finish_reason":{}{}}})", index,
               dump_json(std::exchange(text_, {})), logprobs, reason_, more_members);
  }

  std::vector<Token> tokens;  // of the output
  bool was_taken = false;

 private:
  void add_entry(Token token, const ScoredToken* scored) {
    const std::string name = token_name(*tokenizer_, token);
    append_item(dump_json(name), names_);
    append_item(std::to_string(offset_), offsets_);
    append_item(scored ? logprob_json(scored->logprob) : "null", logprobs_);
    Json top;
    if (scored) {
      for (const auto [other, logprob] : scored->top) {
        top.emplace(token_name(*tokenizer_, other), finite_logprob(logprob));
      }
      top.emplace(name, finite_logprob(scored->logprob));
    }
    append_item(dump_json(top), tops_);
  }

  const Tokenizer* tokenizer_;
  bool with_logprobs_;
  Detokenizer output_;
  int64_t offset_ = 0;
  std::string text_, reason_ = "null";
  std::string names_, offsets_, logprobs_, tops_;  // the items of four JSON lists
};

class CompletionReply final : public ChunkedReply {
 public:
  CompletionReply(const RequestField& body, const Request& request, std::vector<Prompt> prompts,
                  const ServedModel& model)
      : ChunkedReply(body, "cmpl-", "text_completion", model.name),
        choices_per_prompt_(request.choices),
        prompts_(std::move(prompts)),
        choices_(prompts_.size() * request.choices,
                 PendingChoice(model.text.tokenizer, request.logprobs.has_value())),
        owes_echo_(choices_.size(), body["echo"].flag(false)) {}

  void begin(std::span<const Stream>) override {}

  void add(Event event) override {
    Prompt& prompt = prompts_[event.choice / choices_per_prompt_];
    if (event.kind == Event::Kind::PromptToken)
      return prompt.scored.push_back(std::move(event.token));

    PendingChoice& choice = choices_[event.choice];
    if (owes_echo_[event.choice]) choice.add_prompt(prompt);
    owes_echo_[event.choice] = false;
    if (event.kind == Event::Kind::OutputToken) return choice.add_output(event.token);
    event.kind == Event::Kind::Finish ? choice.finish(event.reason) : choice.add_text(event.text);
    if (streamed()) send_choice(take_choice(event.choice));
  }

 private:
  std::vector<std::string> take_choices() override {
    std::vector<std::string> choices;
    for (int i = 0; i < std::ssize(choices_); ++i) choices.push_back(take_choice(i));
    return choices;
  }

  std::string take_choice(int index) {
    PendingChoice& choice = choices_[index];
    std::string ids = ids_member("token_ids", std::exchange(choice.tokens, {}));
    if (!std::exchange(choice.was_taken, true)) {
      ids += ids_member("prompt_token_ids", prompts_[index / choices_per_prompt_].tokens);
    }
    return choice.take(index, ids);
  }

  int choices_per_prompt_;
  std::vector<Prompt> prompts_;
  std::vector<PendingChoice> choices_;
  std::vector<bool> owes_echo_;
};

// A string or a list of ids, or a list of either.
std::vector<Prompt> read_prompts(const RequestField& body, const ServedModel& model,
                                 Request& request) {
  const RequestField field = body["prompt"].required();
  const bool batch = field.is_list() && !field.json().empty() && !field.json()[0].is_number();
  if (batch && field.json().size() * request.choices > kMaxSequences) {
    field.reject(str("times n is more than the limit of {} sequences", kMaxSequences));
  }
  const EncodeOptions options = {.add_special = body["add_special_tokens"].flag(true)};
  const std::string suffix = body["suffix"].string_or_empty();
  if (!suffix.empty()) refuse_fields(body, {"echo"}, "cannot go with a suffix");
  std::vector<Prompt> prompts;
  for (const RequestField& prompt : batch ? field.items() : std::vector{field}) {
    if (!prompt.is_string() && !prompt.is_list()) prompt.reject("must be a string or token ids");
    if (!suffix.empty()) {
      prompts.push_back(
          {fill_in_prompt({prompt.string(), suffix}, body["suffix"], model, request)});
      continue;
    }
    if (prompt.is_list()) {
      prompts.push_back({read_tokens(prompt)});
      continue;
    }
    const std::string& text = prompt.string();
    prompts.push_back({encode_prompt(model.text.tokenizer, text, model.context, options), text});
  }
  return prompts;
}

}  // namespace

Translation translate_completion(const RequestField& body, const ServedModel& model) {
  refuse_fields(body, {"messages", "tools"}, "is for /v1/chat/completions");
  Request request = read_http_fields(body, /*allows_token_ids=*/true);
  if (!request_field("max_tokens").find_in(body)) request.max_tokens = kDefaultMaxTokens;
  if (body["echo"].flag(false)) request.prompt_logprobs = request.logprobs;

  std::vector<Prompt> prompts = read_prompts(body, model, request);
  std::vector<std::vector<Token>> batch;
  size_t tokens = 0;
  for (const Prompt& prompt : prompts) {
    batch.push_back(prompt.tokens);
    tokens += prompt.tokens.size() * request.choices;
  }
  if (request.prompt_logprobs && tokens > kMaxScoredTokens) {
    body["prompt"].reject(str("times n has more than {} tokens to score", kMaxScoredTokens));
  }
  auto reply = std::make_unique<CompletionReply>(body, request, std::move(prompts), model);
  return {std::move(request), std::move(reply), std::move(batch)};
}

}  // namespace lanner
