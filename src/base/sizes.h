#pragma once

#include <cstdint>
#include <string_view>

#include "base/error.h"

namespace lanner {

template <class T>
constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

// For sizes that come from a file or a request. `what` names the size in the error.
inline int64_t checked_mul(int64_t a, int64_t b, std::string_view what) {
  if (a < 0 || b < 0 || (b != 0 && a > INT64_MAX / b)) fail("{} is too large", what);
  return a * b;
}

inline int64_t checked_add(int64_t a, int64_t b, std::string_view what) {
  if (a < 0 || b < 0 || a > INT64_MAX - b) fail("{} is too large", what);
  return a + b;
}

}  // namespace lanner
