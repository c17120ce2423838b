#pragma once

#include <string_view>

namespace lanner {

// The text of openapi.json, which the build embeds.
extern const std::string_view kOpenApi;

}  // namespace lanner
