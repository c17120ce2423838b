#pragma once

#include <cstdint>

namespace lanner {

using Token = int32_t;

}  // namespace lanner
