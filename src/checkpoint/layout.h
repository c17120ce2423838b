#pragma once

#include "checkpoint/checkpoint.h"

// Between the layouts that files have and the one that checkpoint.h describes.

namespace lanner {

Tensors from_safetensors_layout(Tensors stored, const Config& config);

// This also renames; a tensor whose name is unknown keeps it.
Tensors from_gguf_layout(const Tensors& stored, const Config& config);

// Names stay as they are.
Tensors in_gguf_row_order(Tensors standard, const Config& config);

}  // namespace lanner
