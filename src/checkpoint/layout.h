#pragma once

#include "checkpoint/checkpoint.h"

// Between the layouts that files have and the one that checkpoint.h describes.

namespace lanner {

Tensors from_safetensors_layout(Tensors stored, const Config& config);

// These two also rename. A tensor whose name is unknown keeps it when read, and is left out when
// written.
Tensors from_gguf_layout(const Tensors& stored, const Config& config);
Tensors to_gguf_layout(const Tensors& standard, const Config& config);

}  // namespace lanner
