#pragma once

#include <string_view>

#include "base/json_fwd.h"

namespace lanner {

// As parse_json, with room for a whole vocabulary and its merges.
Json parse_large_json(std::string_view text, std::string_view source);

}  // namespace lanner
