#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "base/json_fwd.h"

namespace lanner {

inline constexpr int kMaxJsonDepth = 128;

// Takes linear time, skips a byte-order mark, and throws InvalidRequest, naming `source`, on bad
// syntax or nesting past kMaxJsonDepth.
Json parse_json(std::string_view text, std::string_view source);

// Compact; invalid UTF-8 becomes U+FFFD.
std::string dump_json(const Json& value);

}  // namespace lanner
