#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cache/cache_scope.h"
#include "engine/options.h"
#include "engine/stored/digest.h"

namespace lanner {

// What sets a request's rows and pages apart from those of others with the same tokens.
struct AdapterChoice {
  int adapter = kNoAdapter;
  CacheScope scope{};
};

// An engine's adapters, by name.
class AdapterSet {
 public:
  AdapterSet() = default;
  // Reads all of their weights, unless the options have no prefix cache.
  AdapterSet(const Program& unfused, const EngineOptions& options);

  // For a Request, an EmbedRequest or a RerankRequest. Throws InvalidRequest.
  AdapterChoice choose(const auto& request) const {
    return choose(request.adapter, request.cache_owner, request.cache_salt);
  }

 private:
  AdapterChoice choose(const std::optional<std::string>& name, std::string_view cache_owner,
                       std::string_view cache_salt) const;

  std::vector<std::string> names_;
  // Of their content, so that stored pages outlive a change of name, order or company.
  std::vector<Digest> digests_;
};

}  // namespace lanner
