#pragma once

#include <chrono>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/options.h"
#include "hub/cached_models.h"

namespace lanner {

// A model of the command line, or of the config file.
struct NamedModel {
  std::string name;
  EngineOptions options;  // whose `model` is as it was typed
};

// In `pattern`, a * stands for any text.
struct ModelAlias {
  std::string pattern, name;
};

// A model that requests may ask for, or that model with one of its adapters.
struct ModelCard {
  std::string name;
  EngineOptions options;  // whose `model` is a path, so that loading it downloads nothing
  ModelSummary summary;
  std::string adapter;  // its name, or empty

  const std::string& shown_name() const { return adapter.empty() ? name : adapter; }
};

// Which model a request's name stands for. Any thread may call any method.
class ModelCatalog {
 public:
  // Every name reaches this one, unless it is an adapter's.
  ModelCatalog(ModelCard sole, std::vector<ModelAlias> aliases)
      : sole_(std::move(sole)), aliases_(std::move(aliases)) {}
  // Downloads `models` if need be. With none, it has those of the cache, which get `options`. Each
  // adapter of `options` goes to the model that it fits. Throws if any adapter cannot be applied.
  ModelCatalog(std::vector<NamedModel> models, std::vector<ModelAlias> aliases,
               EngineOptions options);

  bool has_sole_model() const { return sole_.has_value(); }
  // Those whose files can be read, each followed by its adapters.
  std::vector<ModelCard> cards();
  // An empty name takes the first model for `task`, or for any task. Throws a 404 that lists the
  // names, or a 500 if the model's files cannot be read.
  ModelCard find(std::string_view name, std::optional<Task> task);

 private:
  struct Listed {
    NamedModel given;
    std::string path;
    std::optional<ModelSummary> summary;
  };

  void assign(const NamedAdapter& adapter);

  // The caller of these holds the mutex.
  void scan_cache(std::chrono::milliseconds unless_newer_than);
  std::vector<ModelCard> readable_cards() const;
  std::optional<ModelCard> find_exactly(std::string_view name);
  std::optional<ModelCard> find_by_any_name(std::string_view name);
  std::string list_of_names() const;

  const std::optional<ModelCard> sole_;
  const std::vector<ModelAlias> aliases_;
  const EngineOptions options_;
  std::mutex mutex_;
  std::vector<Listed> listed_;
  std::optional<CacheScanner> scanner_;  // if none are listed
  std::vector<CachedModel> cached_;
  std::chrono::steady_clock::time_point scanned_;
};

}  // namespace lanner
