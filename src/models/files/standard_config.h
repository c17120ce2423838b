#pragma once

#include "checkpoint/config.h"

namespace lanner {

// The values of layer_types that any family may have.
inline constexpr const char* kFullLayer = "full_attention";
inline constexpr const char* kSlidingLayer = "sliding_attention";
inline constexpr const char* kLinearLayer = "linear_attention";  // any recurrent one

// A config.json, in any of the spellings that Transformers has used, as open_checkpoint.h describes
// it. Refuses a family or a quantization method that lanner lacks.
Config standard_config(const Config& written);

// Sets a key of a JSON object, unless it has a value.
void fill(Json& object, std::string_view key, Json value);

}  // namespace lanner
