#include "checkpoint/quantized/quantized_matrix.h"

#include <algorithm>
#include <cstring>

#include "base/sizes.h"

namespace lanner {

Encoding QuantizedMatrix::encoding() const {
  if (scheme.kind == Scheme::Kind::Nvfp4) return {Format::NVFP4, {kWholeRow}};
  if (scheme.kind == Scheme::Kind::Mxfp4) return Format::MXFP4;
  // A lone scale is always f32, so that its type never keeps two matrices from fusing.
  Scaling scaling{
      .group = kWholeRow, .has_zeros = zeros.has_value(), .fp8_inputs = scheme.fp8_inputs};
  if (scheme.cols < inputs) {
    scaling.group = scheme.cols;
    scaling.type = scales.float_format().value_or(Format::BF16);
  }
  if (scheme.kind == Scheme::Kind::Fp8) return {Format::F8_E4M3, scaling};
  return {scheme.bits == 8 || codes.dtype == "I8" ? Format::INT8 : Format::INT4, scaling};
}

int64_t QuantizedMatrix::padded_inputs() const {
  return round_up(inputs, info(encoding().format).block_weights);
}

Weight QuantizedMatrix::unread() const {
  return {.name = codes.region.name,
          .format = encoding().format,
          .scaling = encoding().scaling,
          .rows = stack * outputs,
          .cols = padded_inputs()};
}

void write_scales(const Planes& planes, const float* scales, int64_t count, int64_t stride,
                  std::byte* row) {
  std::byte* plane = row + planes.scales_at;
  std::fill(plane, row + planes.row_bytes, std::byte{});
  for (int64_t g = 0; g < count; ++g) {
    const float scale = scales[g * stride];
    if (planes.scaling.type == Format::F32) {
      std::memcpy(plane + 4 * g, &scale, 4);
    } else {
      const uint16_t bits =
          planes.scaling.type == Format::F16 ? float_to_f16(scale) : float_to_bf16(scale);
      std::memcpy(plane + 2 * g, &bits, 2);
    }
  }
}

}  // namespace lanner
