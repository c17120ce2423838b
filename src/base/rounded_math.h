#pragma once

#include <cmath>

// C libraries differ in the last bit of their float functions, and that can change a token. Their
// double ones, rounded to float, all but never differ.

namespace lanner {

inline float rounded_exp(double x) { return static_cast<float>(std::exp(x)); }
inline float rounded_log(double x) { return static_cast<float>(std::log(x)); }
inline float rounded_log1p(double x) { return static_cast<float>(std::log1p(x)); }
inline float rounded_sin(double x) { return static_cast<float>(std::sin(x)); }
inline float rounded_cos(double x) { return static_cast<float>(std::cos(x)); }
inline float rounded_pow(double x, double y) { return static_cast<float>(std::pow(x, y)); }

}  // namespace lanner
