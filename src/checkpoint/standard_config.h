#pragma once

#include "checkpoint/config.h"

namespace lanner {

// The values of layer_types.
inline constexpr const char* kFullLayer = "full_attention";
inline constexpr const char* kSlidingLayer = "sliding_attention";
inline constexpr const char* kLinearLayer = "linear_attention";

// A config.json, in any of the spellings that Transformers has used, as checkpoint.h describes it.
// Refuses a family or a quantization method that lanner lacks.
Config standard_config(const Config& written);

}  // namespace lanner
