#include "entry/serve.h"

#include <algorithm>
#include <set>

#include "base/json.h"
#include "base/os/process.h"
#include "cli/options.h"
#include "cli/settings.h"
#include "engine/load/tensor_parallel.h"
#include "entry/toml_file.h"
#include "hub/fetch.h"
#include "server/server.h"
#include "text/chat/effort.h"

namespace lanner {
namespace {

constexpr int kMaxDrainSeconds = 86400, kMaxModels = 1024, kMaxSeconds = 366 * 86400;

std::vector<Option> in_group(const char* group, std::vector<Option> options) {
  for (Option& option : options) option.group = group;
  return options;
}

// MODEL, or NAME=MODEL.
NamedModel named_model(const std::string& word, EngineOptions options) {
  auto [name, source] = split_named(word);
  if (name.empty() || source.empty()) fail<UsageError>("'{}' must be NAME=MODEL", word);
  options.model = std::move(source);
  return {std::move(name), std::move(options)};
}

// A table of the config file, with a model's own loading options.
NamedModel configured_model(const Json& table, const std::string& source, EngineOptions options) {
  NamedModel model{.options = std::move(options)};
  std::vector<Option> own = loading_options(model.options, Adapters::Many);
  std::erase_if(own, [](const Option& option) {  // the models share a device and a store
    return option.name == "--device" || option.name == "--gpu-memory" ||
           option.name == "--tensor-parallel" || option.name == "--kv-host-memory" ||
           option.name.starts_with("--kv-disk");
  });
  own.push_back({"--model", "", "", text(model.options.model)});
  own.push_back({"--name", "", "", text(model.name)});
  std::set<std::string> given;
  read_settings(table, source, own, given);
  if (model.options.model.empty()) fail<UsageError>("{}: model is missing", source);
  if (model.name.empty()) model.name = model.options.model;
  return model;
}

class Serve final : public Command {
 public:
  Serve()
      : Command("serve", "Serve models over the OpenAI, Anthropic and Ollama APIs",
                {"lanner serve HuggingFaceTB/SmolLM2-135M-Instruct",
                 "lanner serve model.gguf --host 0.0.0.0 --api-key \"$KEY\" --name coder",
                 "lanner serve chat=model.gguf embed=sentence-transformers/all-MiniLM-L6-v2",
                 "lanner serve model.gguf --lora sql=./sql-adapter --lora legal=./legal.gguf",
                 "lanner serve --port 11434 --idle-unload 300",
                 "LANNER_MAX_BATCH=16 lanner serve --config lanner.toml"}) {
    serving_.loading.max_waiting = 1024;
    add({
        {"[MODEL]", "", "Each MODEL or NAME=MODEL; with none, all that `lanner list` shows",
         each_text(model_words_)},
        {"--config", "FILE", "A TOML file of options. Variables such as LANNER_PORT override it",
         text(config_file_)},
        {"--host", "ADDRESS", "Where to listen", text(server_.host)},
        {"--port", "N", "The port; 0 takes a free one", integer(server_.port, 0, 65535)},
        {"--max-waiting", "N", "Requests that may queue for a model before more get 503",
         integer(serving_.loading.max_waiting, 1, 1 << 20)},
        {"--drain-seconds", "N", "How long requests may go on after SIGTERM",
         integer(server_.drain_seconds, 0, kMaxDrainSeconds)},
        {"--truncate", "", "Cut inputs that are too long to embed or rerank",
         flag(serving_.defaults.truncates)},
        {"--no-response-store", "", "Store no responses for previous_response_id",
         flag(serving_.responses.is_on, false)},
        {"--response-memory", "SIZE", "Memory for stored responses; 256M by default",
         byte_size(response_bytes_)},
        {"--response-seconds", "N", "How long a response stays stored",
         integer(serving_.responses.lifetime_seconds, 1, kMaxSeconds)},
        choice_option("--log-format", "FORMAT", "The form of log lines", {"text", "json"},
                      text(log_format_)),
    });
    add(in_group(
        "MODELS",
        {
            {"--name", "NAME", "The name of the one MODEL in replies; by default, MODEL",
             text(name_)},
            {"--alias", "PATTERN=NAME",
             "Other names for a model, with * for any text; may be repeated",
             each_text(alias_words_)},
            {"--memory", "SIZE", "The most that all loaded models take of the device",
             byte_size(serving_.pool.memory_bytes)},
            {"--max-models", "N", "How many may be loaded at once",
             integer(serving_.pool.max_models, 1, kMaxModels)},
            {"--idle-unload", "SECONDS", "Unload a model that has had no request for so long",
             integer(serving_.pool.idle_seconds, 1, kMaxSeconds)},
        }));
    Access& access = server_.access;
    add(in_group(
        "ACCESS",
        {
            {"--api-key", "KEY", "Require this key; may be repeated", each_text(access.api_keys)},
            {"--api-key-file", "FILE", "Require one of its keys, which are one to a line",
             text(key_file_)},
            {"--public-metrics", "", "Serve /metrics without the key, as routers need",
             flag(access.public_metrics)},
            {"--allow-host", "NAME", "Also answer to this Host header; may be repeated",
             each_text(access.hosts)},
            {"--allow-origin", "ORIGIN", "Let pages of this origin, or *, call it; may be repeated",
             each_text(access.origins)},
            {"--allow-image-host", "NAME",
             "Fetch images' URLs from this host, or NAME:PORT; may be repeated",
             each_text(serving_.defaults.image_hosts)},
            {"--tls-cert", "FILE", "Serve HTTPS with this PEM certificate and its chain",
             text(server_.certificate_file)},
            {"--tls-key", "FILE", "Its private key, in PEM", text(server_.private_key_file)},
        }));
    add(loading_options(serving_.loading, Adapters::Many));
    add(in_group("DEFAULTS FOR REQUESTS", default_options()));
  }

  void run() override {
    read_environment(*this);
    serving_.models = read_models(read_config());
    for (const std::string& word : alias_words_) {
      const size_t equals = word.find('=');
      if (equals == 0 || equals == word.npos || equals + 1 == word.size()) {
        fail<UsageError>("--alias must be PATTERN=NAME, not '{}'", word);
      }
      serving_.aliases.push_back({word.substr(0, equals), word.substr(equals + 1)});
    }
    check_usage();
    if (serving_.models.size() == 1 && follow_rank_0(serving_.models[0].options)) return;

    if (!name_.empty()) serving_.models[0].name = name_;
    if (!key_file_.empty()) server_.access.read_key_file(key_file_);
    if (response_bytes_ > 0) serving_.responses.max_bytes = response_bytes_;
    if (log_format_ == "json") server_.log_format = LogFormat::JsonLines;
    if (!effort_.empty()) defaults_["reasoning_effort"] = effort_;
    if (!defaults_.empty()) serving_.defaults.fields = std::make_shared<const Json>(defaults_);
    serve(server_);
  }

 private:
  // Each value is checked as a request's would be, and kept as a request would have it.
  std::vector<Option> default_options() {
    std::vector<Option> flags;
    for (const FieldSpec& field : request_fields()) {
      if (field.group != FieldGroup::Sampling) continue;
      OptionValue& value = flags.emplace_back(field_option(field.name, checked_)).value;
      value.read = [this, &field, check = value.read](const RequestField& setting) {
        check(setting);
        defaults_[field.name].merge_patch(setting.json());
      };
    }
    flags.push_back(choice_option("--reasoning-effort", "LEVEL", "For models that think first",
                                  {kEffortLevels.begin(), kEffortLevels.end()}, text(effort_)));
    return flags;
  }

  // Sets the options that the file has, and returns its list of models.
  Json read_config() {
    Json models = Json::array();
    if (config_file_.empty()) return models;
    Json config = read_toml_file(config_file_);
    for (const char* key : {"model", "models"}) {
      if (!config.contains(key)) continue;
      const Json listed = config[key].is_array() ? config[key] : Json::array({config[key]});
      models.insert(models.end(), listed.begin(), listed.end());
      config.erase(key);
    }
    if (config.contains("config"))
      fail<UsageError>("{}: it cannot name another config", config_file_);
    read_settings(config, config_file_, options, given);
    return models;
  }

  std::vector<NamedModel> read_models(const Json& configured) {
    const std::string inherited = environment_variable("LANNER_MODEL");
    if (model_words_.empty() && !inherited.empty()) model_words_.push_back(inherited);
    const Json listed = model_words_.empty() ? configured : Json(model_words_);
    EngineOptions common = serving_.loading;
    // Among several models, the catalog finds the one that each adapter is for.
    (listed.size() == 1 ? serving_.loading : common).adapters.clear();
    std::vector<NamedModel> models;
    for (const Json& one : listed) {
      const std::string source = str("{}: model {}", config_file_, models.size() + 1);
      if (!one.is_object() && !one.is_string())
        fail<UsageError>("{} must be a string or a table", source);
      NamedModel model = one.is_object() ? configured_model(one, source, common)
                                         : named_model(one.get<std::string>(), common);
      if (std::ranges::count(models, model.name, &NamedModel::name) > 0) {
        fail<UsageError>("two models are named {}; give each as NAME=MODEL", model.name);
      }
      models.push_back(std::move(model));
    }
    return models;
  }

  void check_adapter_names() const {
    std::vector<NamedAdapter> adapters = serving_.loading.adapters;
    if (serving_.models.empty() && !adapters.empty()) fail<UsageError>("--lora needs a MODEL");
    std::set<std::string> names = {name_};
    for (const NamedModel& model : serving_.models) {
      names.insert({model.name, model.options.model});
      adapters.insert(adapters.end(), model.options.adapters.begin(), model.options.adapters.end());
    }
    for (const NamedAdapter& adapter : adapters) {
      if (names.insert(adapter.name).second) continue;
      fail<UsageError>("the name {} is taken; give each adapter its own, as NAME=PATH",
                       adapter.name);
    }
  }

  void check_usage() const {
    const bool has_ranks = uses_ranks(serving_.loading);
    if (serving_.models.size() != 1 && !name_.empty()) {
      fail<UsageError>("--name is for one MODEL; name each of several as NAME=MODEL");
    }
    if (serving_.models.size() != 1 && !serving_.loading.mmproj.empty()) {
      fail<UsageError>("--mmproj is for one MODEL; with several, put each beside its model");
    }
    check_adapter_names();
    if (serving_.models.size() != 1 && has_ranks)
      fail<UsageError>("--tensor-parallel needs one MODEL");
    if (has_ranks && (serving_.pool.idle_seconds > 0 || serving_.pool.memory_bytes > 0)) {
      fail<UsageError>("--idle-unload and --memory cannot go with --tensor-parallel");
    }
    for (const std::string& host : serving_.defaults.image_hosts) {
      if (is_host(host)) continue;
      fail<UsageError>(
          "--allow-image-host must be a host such as example.com or 10.0.0.5:9000, not '{}'", host);
    }
    if (server_.certificate_file.empty() != server_.private_key_file.empty()) {
      fail<UsageError>("--tls-cert and --tls-key need each other");
    }
  }

  ServerOptions server_;
  ServingOptions& serving_ = server_.serving;
  std::vector<std::string> model_words_, alias_words_;
  std::string config_file_, name_, key_file_, log_format_ = "text", effort_;
  int64_t response_bytes_ = 0;
  Request checked_;
  Json defaults_ = Json::object();
};

}  // namespace

std::unique_ptr<Command> serve_command() { return std::make_unique<Serve>(); }

}  // namespace lanner
