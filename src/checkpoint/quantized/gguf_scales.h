#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf_file.h"

// Beside an NVFP4 or FP8 NAME.weight, a GGUF has NAME.scale: one factor, or one for each expert.
// It is left out where it would be 1.

namespace lanner {

// Refuses a scale whose type or shape does not suit its matrix.
void check_gguf_scales(const GgufHeader& header, std::string_view source);

// Moves those scales into their matrices' rows, and drops the scales of activations and caches.
void attach_gguf_scales(Tensors& tensors, std::string_view source);

}  // namespace lanner
