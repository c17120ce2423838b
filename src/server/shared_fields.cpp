#include "server/shared_fields.h"

#include <charconv>
#include <climits>

#include "base/json.h"
#include "program/step.h"

namespace lanner {
namespace {

constexpr size_t kMaxConstraintBytes = 1 << 20;

std::vector<std::pair<Token, float>> read_logit_bias(const RequestField& field) {
  if (field && field.object().size() > kMaxLogitBiases) {
    field.reject(str("has more than {} entries", kMaxLogitBiases));
  }
  std::vector<std::pair<Token, float>> biases;
  for (const auto& entry : field.json().items()) {
    const std::string& key = entry.key();
    Token token = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    if (error != std::errc() || end != key.data() + key.size()) {
      field.reject(str("has the key '{:.40}', which is not a token id", key));
    }
    biases.emplace_back(token, *field[key].required().number());
  }
  return biases;
}

std::optional<uint64_t> read_seed(const RequestField& seed) {
  if (!seed) return std::nullopt;
  if (!seed.json().is_number_integer()) seed.reject("must be a 64-bit integer");
  return seed.json().get<uint64_t>();
}

void check_constraint_size(const RequestField& field) {
  const size_t bytes = field.is_string() ? field.string().size() : dump_json(field.json()).size();
  if (bytes > kMaxConstraintBytes) field.reject(str("has more than {} bytes", kMaxConstraintBytes));
}

Rule choice_rule(const RequestField& list) {
  check_constraint_size(list);
  std::vector<Rule> choices;
  for (const RequestField& choice : list.items()) choices.push_back(Rule::text(choice.string()));
  if (choices.empty()) list.reject("is empty");
  return Rule::choice(std::move(choices));
}

// vLLM's fields, in their present spelling and their older one.
void read_structured_outputs(const RequestField& body, Request& request) {
  const auto spelled = [&](const std::string& kind) {
    const RequestField present = body["structured_outputs"][kind];
    return present ? present : body["guided_" + kind];
  };
  if (const RequestField schema = spelled("json")) {
    constrain(request, schema, schema_rule(schema));
  }
  if (const RequestField regex = spelled("regex")) constrain(request, regex, regex_rule(regex));
  if (const RequestField list = spelled("choice")) constrain(request, list, choice_rule(list));
  if (const RequestField any = spelled("json_object"); any.flag(false)) {
    constrain(request, any, Rule::any_json_object());
  }
  for (const RequestField& other : {spelled("grammar"), spelled("structural_tag")}) {
    if (other) other.reject("is not supported; give a JSON schema or a regular expression");
  }
}

Json text_part(const std::string& text) { return {{"type", "text"}, {"text", text}}; }

}  // namespace

void constrain(Request& request, const RequestField& source, Rule rule) {
  if (request.constraint) source.reject("is a second constraint on the output; give only one");
  request.constraint = std::move(rule);
}

Rule regex_rule(const RequestField& regex) {
  check_constraint_size(regex);
  return Rule::regex(regex.string());
}

Rule schema_rule(const RequestField& schema) {
  check_constraint_size(schema);
  return Rule::json(schema.is_string() ? parse_json(schema.string(), schema.name())
                                       : schema.json());
}

Request read_settings(const RequestField& body) {
  Request request;
  request.sampling = {
      .temperature = body["temperature"].number(),
      .top_k = body["top_k"].limit(-1),
      .top_p = body["top_p"].number(),
      .min_p = body["min_p"].number(),
      .repetition_penalty = body["repetition_penalty"].number(),
      .presence_penalty = body["presence_penalty"].number().value_or(0),
      .frequency_penalty = body["frequency_penalty"].number().value_or(0),
      .seed = read_seed(body["seed"]),
      .logit_bias = read_logit_bias(body["logit_bias"]),
  };
  request.min_tokens = body["min_tokens"].limit(0).value_or(0);
  request.stop_tokens = read_tokens(body["stop_token_ids"]);
  request.ignore_eos = body["ignore_eos"].flag(false);
  read_structured_outputs(body, request);
  return request;
}

std::vector<std::string> read_stops(const RequestField& stop) {
  std::vector<std::string> stops;
  for (const RequestField& item : stop.is_string() ? std::vector{stop} : stop.items()) {
    if (!item.string().empty()) stops.push_back(item.string());
  }
  return stops;
}

std::vector<Token> read_tokens(const RequestField& list) {
  if (list && !list.is_list()) list.reject("must be a list of token ids");
  std::vector<Token> tokens;
  for (const Json& id : list.json()) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() > INT_MAX) {
      list.reject(str("has {:.40}, which is not a token id", dump_json(id)));
    }
    tokens.push_back(id.get<Token>());
  }
  return tokens;
}

void read_format(const RequestField& format, Request& request) {
  if (!format) return;
  const std::string type = format["type"].string();
  const RequestField schema = (format["json_schema"] ? format["json_schema"] : format)["schema"];
  if (type == "json_schema" || (type == "json_object" && schema)) {
    constrain(request, format, schema_rule(schema.required()));
  } else if (type == "json_object") {
    constrain(request, format, Rule::any_json_object());
  } else if (type != "text") {
    format["type"].reject("must be text, json_object or json_schema");
  }
}

Json read_content(const RequestField& content, Author author) {
  if (!content) return "";
  if (content.is_string()) return content.string();
  if (!content.is_list()) content.reject("must be a string or a list of parts");
  Json parts = Json::array();
  for (const RequestField& part : content.items()) parts.push_back(read_content_part(part, author));
  return parts;
}

Json read_content_part(const RequestField& part, Author author) {
  if (part.is_string()) return text_part(part.string());
  const std::string type = part["type"].string();
  if (type == "text" || type == "input_text" || type == "output_text") {
    return text_part(part["text"].string());
  }
  if (type == "refusal") return text_part(part["refusal"].string());
  if (type == "document" && part["source"]["type"].string_or_empty() == "text") {
    return text_part(part["source"]["data"].string());
  }
  if (type == "tool_reference") return text_part(part["tool_name"].string());
  const std::string kind = type.find("image") != std::string::npos ? "image" : str("{:.40}", type);
  if (author == Author::Tool)
    return text_part(str("[{} omitted: this model reads only text]", kind));
  part.reject(str("is of type {}, and this model reads only text", kind));
}

Json new_chat(const RequestField& body) {
  Json chat = {{"messages", Json::array()}};
  if (const RequestField variables = body["chat_template_kwargs"]) {
    chat["chat_template_kwargs"] = variables.object();
  }
  return chat;
}

Json function_tool(const std::string& name, const RequestField& description, const Json& parameters,
                   const RequestField& strict) {
  Json function = {{"name", name}, {"description", description.string_or_empty()}};
  if (!parameters.is_null()) function["parameters"] = parameters;
  if (strict.flag(false)) function["strict"] = true;
  return {{"type", "function"}, {"function", std::move(function)}};
}

Json function_call(const std::string& id, const std::string& name, const std::string& arguments) {
  return {
      {"id", id}, {"type", "function"}, {"function", {{"name", name}, {"arguments", arguments}}}};
}

Json function_choice(const std::string& name) {
  return {{"type", "function"}, {"function", {{"name", name}}}};
}

}  // namespace lanner
