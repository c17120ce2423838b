#pragma once

#include "checkpoint/config.h"

namespace lanner {

// A config.json, in any of the spellings that Transformers has used, as checkpoint.h describes it.
// Refuses a family or a quantization method that lanner lacks.
Config standard_config(const Config& written);

}  // namespace lanner
