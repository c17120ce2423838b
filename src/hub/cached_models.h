#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "hub/model_summary.h"
#include "hub/repository.h"

// The models in Hugging Face's cache. Nothing here uses the network.

namespace lanner {

struct CachedModel {
  ModelId id;
  std::filesystem::path path;
  ModelSummary summary;
};

// Lists the whole models that lanner can run, in the order of their names. It reads a repository's
// headers again only when that repository's files have changed.
class CacheScanner {
 public:
  std::vector<CachedModel> scan();

 private:
  struct Seen {
    std::vector<Revision> revisions;
    std::vector<CachedModel> models;
  };

  const HubSettings settings_ = HubSettings::from_environment();
  std::map<std::string, Seen> seen_;  // by repository and revision
};

// The one of `models` that a command would run for this name, or null.
const CachedModel* find_among(const std::vector<CachedModel>& models, std::string_view name);

// Deletes the files of a model that no other model needs, and returns their bytes. Throws if the
// cache has none of them.
int64_t remove_cached_model(std::string_view model);

}  // namespace lanner
