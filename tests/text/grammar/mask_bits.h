#pragma once

#include <cstdint>
#include <span>

#include "base/token.h"

namespace lanner {

inline bool is_allowed(std::span<const uint32_t> mask, Token token) {
  return (mask[token / 32] >> token % 32 & 1) != 0;
}

}  // namespace lanner
