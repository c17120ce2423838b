#include "server/routes/queries.h"

#include "api/request/chat.h"
#include "api/request/fields.h"
#include "base/json.h"
#include "server/http/http.h"

namespace lanner {
namespace {

// Both SDKs ask at the same address, so a description and a list have the fields of both.
Json description_of(const ModelCard& card, ModelPool& pool) {
  const int context = pool.context_of(card);
  return {{"id", card.shown_name()},
          {"object", "model"},
          {"created", card.summary.modified_at},
          {"owned_by", "lanner"},
          {"max_model_len", context},
          {"type", "model"},
          {"display_name", card.shown_name()},
          {"created_at", iso_time(card.summary.modified_at)},
          {"lifecycle", "active"},
          {"max_input_tokens", context},
          {"parent", card.adapter.empty() ? Json() : Json(card.name)},
          {"task", task_name(card.summary.task)},
          {"loaded", pool.is_loaded(card.name)}};
}

}  // namespace

const char* const kServerVersion = LANNER_VERSION;

std::string list_models(const Lookup& lookup) {
  Json models = Json::array();
  for (const ModelCard& card : lookup.server.catalog.cards()) {
    models.push_back(description_of(card, lookup.server.pool));
  }
  return dump_json({{"object", "list"},
                    {"data", models},
                    {"has_more", false},
                    {"first_id", models.empty() ? Json() : models.front()["id"]},
                    {"last_id", models.empty() ? Json() : models.back()["id"]}});
}

std::string describe_model(const Lookup& lookup) {
  ServerState& server = lookup.server;
  return dump_json(description_of(server.catalog.find(lookup.argument, std::nullopt), server.pool));
}

std::string server_version(const Lookup&) { return dump_json({{"version", kServerVersion}}); }

std::string count_message_tokens(const RequestField& body, const ServedModel& model) {
  const std::vector<Token> tokens =
      encode_with_images(chat_of_message(body), model.text, model.image_sources());
  return dump_json({{"input_tokens", tokens.size()}});
}

// As text: a tree of JSON would take some 80 bytes for each token and its name.
std::string tokenize(const RequestField& body, const ServedModel& model) {
  const Tokenizer& tokenizer = model.text.tokenizer;
  const std::vector<Token> tokens =
      body["messages"]
          ? encode_with_images(chat_of_chat_completion(body), model.text, model.image_sources())
          : tokenizer.encode(body["prompt"].string(),
                             {.add_special = body["add_special_tokens"].flag(true)});
  std::string result = str(R"({{"count":{},"max_model_len":{})", tokens.size(), model.context);
  const auto add_list = [&](std::string_view key, const auto& json_of) {
    result += str(R"(,"{}":[)", key);
    for (const Token token : tokens) result.append(json_of(token)).push_back(',');
    if (!tokens.empty()) result.pop_back();
    result += ']';
  };
  add_list("tokens", [](Token token) { return std::to_string(token); });
  if (body["return_token_strs"].flag(false)) {
    add_list("token_strs", [&](Token token) { return dump_json(tokenizer.bytes(token)); });
  }
  result += '}';
  return result;
}

std::string detokenize(const RequestField& body, const ServedModel& model) {
  const Tokenizer& tokenizer = model.text.tokenizer;
  const std::vector<Token> tokens = read_tokens(body["tokens"].required());
  size_t bytes = 0;
  for (const Token token : tokens) {
    if (token >= tokenizer.size()) {
      body["tokens"].reject(str("has {}, outside the vocabulary of {}", token, tokenizer.size()));
    }
    bytes += tokenizer.bytes(token).size();
  }
  if (bytes > kMaxBodyBytes) body["tokens"].reject("spells more text than a request may have");
  return dump_json(
      {{"prompt", tokenizer.decode(tokens, {.keep_special = true, .starts_text = true})}});
}

std::string tokenizer_info(const RequestField&, const ServedModel& model) {
  const Tokenizer& tokenizer = model.text.tokenizer;
  const auto name = [&](std::optional<Token> token) {
    return token ? Json(tokenizer.bytes(*token)) : Json();
  };
  const std::string& chat_template = model.text.chat_template.source();
  return dump_json({{"bos_token", name(tokenizer.bos())},
                    {"eos_token", name(tokenizer.eos())},
                    {"pad_token", name(tokenizer.pad())},
                    {"chat_template", chat_template.empty() ? Json() : Json(chat_template)},
                    {"model_max_length", model.context}});
}

}  // namespace lanner
