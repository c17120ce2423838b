#include "text/reply/tools.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "text/chat/request_field.h"
#include "text/reply/json_text.h"

namespace lanner {
namespace {

// How many subschemas are looked at for one parameter's types. References may form cycles.
constexpr int kMaxSubschemas = 256;

unsigned types_named(const Json& name) {
  static const std::map<std::string, unsigned, std::less<>> kTypes = {
      {"string", kJsonString},   {"integer", kJsonNumber}, {"number", kJsonNumber},
      {"boolean", kJsonBoolean}, {"null", kJsonNull},      {"array", kJsonArray},
      {"object", kJsonObject}};
  const auto found = name.is_string() ? kTypes.find(name.get<std::string>()) : kTypes.end();
  return found == kTypes.end() ? kAnyJsonType : found->second;
}

unsigned type_of_value(const Json& value) { return types_named(value.type_name()); }

const Json* referent(const Json& root, const Json& reference) {
  try {
    const std::string& text = reference.get_ref<const std::string&>();
    return text.starts_with('#') ? &root.at(Json::json_pointer(text.substr(1))) : nullptr;
  } catch (const Json::exception&) {
    return nullptr;
  }
}

// Finds which types a parameter's schema allows.
struct TypeSearch {
  const Json& root;
  int subschemas_left = kMaxSubschemas;
  bool restricts_strings = false;

  unsigned types(const Json& schema) {
    unsigned allowed = kAnyJsonType;
    if (!schema.is_object() || --subschemas_left < 0) return allowed;
    for (const auto& [keyword, value] : schema.get_ref<const Json::object_t&>()) {
      // Iterating over a scalar gives the scalar.
      const auto any = [&](auto types_of) {
        unsigned some = 0;
        for (const Json& item : value) some |= types_of(item);
        return some;
      };
      if (keyword == "type") allowed &= any(types_named);
      if (keyword == "enum") allowed &= any(type_of_value);
      if (keyword == "const") allowed &= type_of_value(value);
      if (keyword == "anyOf" || keyword == "oneOf") {
        allowed &= any([&](const Json& item) { return types(item); });
      }
      if (keyword == "allOf") allowed &= ~any([&](const Json& item) { return ~types(item); });
      if (const Json* target = keyword == "$ref" ? referent(root, value) : nullptr) {
        allowed &= types(*target);
      }
      for (const char* name : {"enum", "const", "pattern", "format", "minLength", "maxLength"}) {
        restricts_strings |= keyword == name;
      }
    }
    return allowed;
  }
};

std::vector<ToolParameter> parameters_of(const Json& schema) {
  std::set<std::string> required;
  for (const Json& name : schema.value("required", Json())) {
    if (name.is_string()) required.insert(name.get<std::string>());
  }
  std::vector<ToolParameter> parameters;
  const auto properties = schema.find("properties");
  if (properties != schema.end() && properties->is_object()) {
    for (const auto& [name, property] : properties->get_ref<const Json::object_t&>()) {
      TypeSearch search{schema};
      const unsigned types = search.types(property);
      parameters.push_back({name, (Json::json_pointer("/properties") / name).to_string(), types,
                            required.erase(name) > 0, search.restricts_strings});
    }
  }
  for (const std::string& name : required) {
    parameters.push_back({.name = name, .types = kAnyJsonType, .required = true});
  }
  return parameters;
}

Tool read_tool(const RequestField& function) {
  Tool tool{.name = function["name"].string(), .enforced = function["strict"].flag(false)};
  if (tool.name.empty() || tool.name.find_first_of(kNameEnds) != std::string::npos) {
    function["name"].reject("must be a name with no spaces, brackets or quotes");
  }
  Json schema = function["parameters"] ? function["parameters"].object() : Json::object();
  if (schema.empty()) schema["additionalProperties"] = false;
  schema["type"] = "object";
  tool.parameters = parameters_of(schema);
  tool.schema = std::make_shared<Json>(std::move(schema));
  return tool;
}

ToolOffer::Choice read_mode(const RequestField& mode) {
  using enum ToolOffer::Choice;
  if (!mode || mode.string() == "auto") return Auto;
  if (mode.string() == "required") return Required;
  if (mode.string() != "none") mode.reject("must be auto, none, required or a function");
  return Forbidden;
}

void keep_only(ToolOffer& offer, const std::vector<RequestField>& chosen) {
  decltype(offer.tools) kept;
  for (const RequestField& tool : chosen) {
    const RequestField name = tool["function"]["name"];
    const auto found = offer.tools.find(name.string());
    if (found == offer.tools.end()) {
      name.reject(str("is '{}', which is not among the tools", name.string().substr(0, 80)));
    }
    kept.insert(*found);
  }
  offer.tools = std::move(kept);
}

}  // namespace

Rule Tool::arguments_rule(std::string string_delimiter) const {
  const JsonOptions options{.string_delimiter = std::move(string_delimiter)};
  return enforced ? Rule::json(*schema, options) : Rule::json({{"type", "object"}}, options);
}

void Tool::require_plain_parameters() const {
  for (const char* keyword : {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const",
                              "minProperties", "maxProperties", "dependencies", "dependentRequired",
                              "dependentSchemas", "patternProperties", "propertyNames"}) {
    if (!schema->contains(keyword)) continue;
    fail<InvalidRequest>(
        "'{}' at the top of the parameters of '{}' cannot be enforced in this model's tool calls",
        keyword, name.substr(0, 80));
  }
}

bool ToolOffer::needs_constraint() const {
  return choice != Choice::Auto || (!parallel && !tools.empty()) ||
         std::ranges::any_of(tools, [](const auto& entry) { return entry.second.enforced; });
}

ToolOffer read_tool_offer(const Json& json) {
  using enum ToolOffer::Choice;
  const RequestField request(json), choice = request["tool_choice"];
  ToolOffer offer{.parallel = request["parallel_tool_calls"].flag(true)};
  for (const RequestField& field : request["tools"].items()) {
    Tool tool = read_tool(field["function"]);
    offer.tools.try_emplace(std::string(tool.name), std::move(tool));
  }

  if (!choice || choice.is_string()) {
    offer.choice = read_mode(choice);
  } else if (const RequestField allowed = choice["allowed_tools"]) {
    offer.choice = read_mode(allowed["mode"]);
    keep_only(offer, allowed["tools"].items());
    if (offer.choice == Auto) offer.choice = offer.tools.empty() ? Forbidden : Restricted;
  } else {
    offer.choice = Required;
    offer.parallel = false;
    keep_only(offer, {choice});
  }

  if (offer.choice == Required && offer.tools.empty())
    choice.reject("requires a tool, but there are none");
  if (request["tools"].items().empty()) offer.choice = Auto;
  if (offer.choice == Forbidden) offer.tools.clear();
  for (auto& [name, tool] : offer.tools) tool.enforced |= offer.choice == Required;
  return offer;
}

}  // namespace lanner
