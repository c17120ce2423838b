#pragma once

#include <nlohmann/json_fwd.hpp>

namespace lanner {

// Keeps key order, which templates and schemas depend on. Looking up a key takes linear time.
using Json = nlohmann::ordered_json;

}  // namespace lanner
