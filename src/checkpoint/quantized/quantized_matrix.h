#pragma once

#include <memory>
#include <optional>

#include "checkpoint/quantized/schemes.h"
#include "checkpoint/stored_tensor.h"

namespace lanner {

// The tensors of one quantized matrix, whose types and shapes agree with its scheme.
struct QuantizedMatrix {
  Scheme scheme;
  int64_t stack = 1, outputs = 0, inputs = 0;  // `stack` matrices of [outputs, inputs]
  StoredTensor codes, scales;
  std::optional<StoredTensor> zeros;
  std::optional<StoredTensor> global_scale;  // NVFP4's, one for each of the stack
  bool divides_by_global_scale = false;

  Encoding encoding() const;
  // The inputs, and after them zeros up to a whole block.
  int64_t padded_inputs() const;
  // The weight that the readers give, but for its `read`.
  Weight unread() const;
};

// Writes a row's scales, and clears the rest of the row after them. `scales` has `count` of them,
// each `stride` after the last.
void write_scales(const Planes& planes, const float* scales, int64_t count, int64_t stride,
                  std::byte* row);

// For the schemes that store a matrix by outputs, as a Weight has it.
Weight read_by_rows(QuantizedMatrix matrix);

// AWQ and GPTQ store a matrix by inputs, so a row needs all of it. The threads that ask for rows
// transpose it together, and it is held until its rows have been read, or others need the room.
class HeldMatrices;
std::shared_ptr<HeldMatrices> make_held_matrices();
Weight read_by_columns(QuantizedMatrix matrix, std::shared_ptr<HeldMatrices> held);

}  // namespace lanner
