#pragma once

#include <span>

#include "checkpoint/checkpoint.h"
#include "checkpoint/quantized/schemes.h"
#include "checkpoint/stored_tensor.h"

namespace lanner {

enum class Contents : uint8_t { Present, HeadersOnly };

// Takes the tensors of each quantized matrix out of `stored`, and returns its weight under the name
// that it would have as floats. Drops the scales of activations and caches.
//
// A matrix's own tensors say which of the schemes it has, since a config's patterns match the names
// of Transformers' modules, which are not always the file's. One that has none of them, or might
// have either of two, is an Error.
Tensors take_quantized(StoredTensors& stored, std::span<const Scheme> schemes, Contents contents);

}  // namespace lanner
