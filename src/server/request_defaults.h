#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "server/api_error.h"

namespace lanner {

// What the server's options say of every request.
struct ServerDefaults {
  // Sampling fields and reasoning_effort, by their names in the table of fields. May be null.
  std::shared_ptr<const Json> fields;
  bool truncates = false;                // inputs to embed or rerank, when they are too long
  std::vector<std::string> image_hosts;  // that a request's images may be fetched from

  // Adds those of `fields` that the request does not set, in any spelling.
  void fill_in(Json& body, ErrorShape dialect) const;
};

}  // namespace lanner
