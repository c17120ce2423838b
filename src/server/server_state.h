#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/models/pool.h"
#include "server/openai/response_store.h"
#include "server/request_defaults.h"
#include "text/chat/request_field.h"

namespace lanner {

// What a server serves, and how.
struct ServingOptions {
  std::vector<NamedModel> models;  // with none, those of the cache
  EngineOptions loading;  // for those, and the device of all; and adapters that are for any
  std::vector<ModelAlias> aliases;
  PoolOptions pool;
  ResponseStoreOptions responses;
  ServerDefaults defaults;
};

// All that outlives a request.
struct ServerState {
  // A sole model is loaded now.
  explicit ServerState(const ServingOptions& options)
      : pool(options.models.size() == 1 ? options.models[0].options : options.loading, options.pool,
             options.models.size() != 1),
        catalog(options.models.size() == 1
                    ? ModelCatalog(pool.load_sole(options.models[0]), options.aliases)
                    : ModelCatalog(options.models, options.aliases, options.loading)),
        responses(options.responses),
        defaults(options.defaults) {}

  // The model that a request's body names.
  ModelCard card_for(const RequestField& body, std::optional<Task> task) {
    const RequestField name = body["model"];
    return catalog.find(catalog.has_sole_model() && !name.is_string() ? "" : name.string_or_empty(),
                        task);
  }

  ModelPool pool;
  ModelCatalog catalog;
  ResponseStore responses;
  const ServerDefaults defaults;
};

// A request that needs no loaded model.
struct Lookup {
  ServerState& server;
  const RequestField& body;
  std::string_view argument;  // the part of the path that its route leaves open
  const std::string& api_key;
  const KeepWaiting& keep_waiting;
};

}  // namespace lanner
