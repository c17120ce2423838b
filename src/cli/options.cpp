#include "cli/options.h"

#include <algorithm>

#include "base/json.h"
#include "base/option_name.h"
#include "cli/input.h"

namespace lanner {
namespace {

Json as_type(FieldType type, const std::string& name, const std::string& word) {
  if (type == FieldType::Flag) return true;
  if (type == FieldType::Integer || type == FieldType::Number) return as_number(word);
  if (type != FieldType::Biases) return word;
  const size_t equals = word.find('=');
  if (equals == word.npos) fail<InvalidRequest>("{} must be ID=X, not '{}'", name, word);
  return {{word.substr(0, equals), as_number(word.substr(equals + 1))}};
}

}  // namespace

void read_word(const OptionValue& value, const std::string& name, const std::string& word) {
  value.read(RequestField(as_type(value.type, name, word), name));
}

std::vector<Option> loading_options(EngineOptions& options, Adapters adapters) {
  std::vector<Option> flags = option_table(options);
  Option& lora = *std::ranges::find(flags, "lora", &Option::name);
  if (adapters == Adapters::Many) lora.help += "; may be repeated";
  lora.value.read = [&options, adapters, read = lora.value.read](const RequestField& given) {
    if (adapters == Adapters::One && !options.adapters.empty()) {
      given.reject("is given twice, and only `lanner serve` can choose among adapters");
    }
    read(given);
  };
  for (Option& option : flags) {
    option.name = option_name(option.name);
    option.group = "LOADING";
  }
  return flags;
}

std::vector<Option> sampling_options(Request& request) {
  std::vector<Option> flags;
  for (const FieldSpec& field : request_fields()) {
    if (field.group != FieldGroup::Sampling) continue;
    flags.emplace_back(field_option(field.name, request)).group = "SAMPLING";
  }
  return flags;
}

Option loading_option(std::string_view name, EngineOptions& options) {
  const std::vector<Option> flags = loading_options(options);
  return *std::ranges::find(flags, option_name(name), &Option::name);
}

Option field_option(std::string_view name, Request& request) {
  const FieldSpec& field = request_field(name);
  const auto read = [&field, &request](const RequestField& value) {
    if (value.is_string()) {
      if (value.string().empty()) value.reject("is empty");
      require_utf8_text(value.string(), value.name());
    }
    field.read(value, request);
  };
  const bool repeats = field.type == FieldType::Strings || field.type == FieldType::Biases;
  return {option_name(name),
          std::string(field.placeholder),
          str("{}{}", field.help, repeats ? "; may be repeated" : ""),
          {.type = field.type, .read = read, .repeats = repeats}};
}

void skip_unnamed_tower(EngineOptions& options) {
  if (options.mmproj.empty()) options.vision = false;
}

Option model_argument(std::string& model) {
  return {"MODEL", "",
          "A Hugging Face id (owner/name[:Q4_K_M][@REVISION]), a folder or a GGUF file",
          text(model)};
}

Option json_flag(bool& json) { return {"--json", "", "Print the result as JSON", flag(json)}; }

OptionValue any_text(std::optional<std::string>& target) {
  return {FieldType::String, [&target](const RequestField& value) { target = value.string(); }};
}

OptionValue each_text(std::vector<std::string>& target) {
  const auto read = [&target](const RequestField& value) {
    text(target.emplace_back()).read(value);
  };
  return {.type = FieldType::String, .read = read, .repeats = true};
}

}  // namespace lanner
