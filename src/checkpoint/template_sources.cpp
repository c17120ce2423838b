#include "checkpoint/template_sources.h"

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/config.h"
#include "checkpoint/model_files.h"

namespace lanner {
namespace {

// `chat_template` is a string, a list of {"name", "template"}, or an object keyed by name.
std::optional<std::string> template_in(const Config& config, const std::string& name) {
  if (!config.has("chat_template")) return std::nullopt;
  const Json& field = config.json().at("chat_template");
  if (field.is_object()) {
    const Config named = config.section("chat_template");
    return named.has(name) ? std::optional(named.string(name)) : std::nullopt;
  }
  if (!field.is_array()) {
    return name == "default" ? std::optional(config.string("chat_template")) : std::nullopt;
  }
  for (const Json& item : field) {
    const Config entry(item, config.source());
    if (entry.string("name") == name) return entry.string("template");
  }
  return std::nullopt;
}

}  // namespace

std::optional<TemplateSource> find_template(const ModelFiles& files, const std::string& name) {
  const bool main = name == "default";
  if (const GgufMetadata* gguf = files.gguf()) {
    const std::string key = main ? "tokenizer.chat_template" : "tokenizer.chat_template." + name;
    const auto text = gguf->string(key);
    if (!text || text->empty()) return std::nullopt;
    return TemplateSource{std::string(*text), str("{} of {}", key, gguf->source())};
  }
  const std::string file =
      main ? "chat_template.jinja" : str("additional_chat_templates/{}.jinja", name);
  if (auto text = files.read(file)) return TemplateSource{std::move(*text), files.name_of(file)};
  // As in Transformers, template files replace all that the configs have.
  if (!main && files.read("chat_template.jinja")) return std::nullopt;
  for (const char* config : {"tokenizer_config.json", "chat_template.json"}) {
    const auto json = files.read(config);
    if (!json) continue;
    const std::string path = files.name_of(config);
    if (auto text = template_in(Config(parse_json(*json, path), path), name);
        text && !text->empty()) {
      return TemplateSource{std::move(*text), str("the chat template of {}", path)};
    }
  }
  return std::nullopt;
}

}  // namespace lanner
