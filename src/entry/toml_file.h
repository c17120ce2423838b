#pragma once

#include <string>

#include "base/json_fwd.h"

namespace lanner {

// Its tables as objects. Throws, with the line, if the file is not TOML or has a date or a time.
Json read_toml_file(const std::string& path);

}  // namespace lanner
