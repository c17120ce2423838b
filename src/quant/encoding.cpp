#include "quant/encoding.h"

#include <algorithm>

#include "base/error.h"
#include "base/sizes.h"

namespace lanner {

bool Encoding::is_valid() const {
  if (!is_scaled(format)) return scaling == Scaling{};
  if (format == Format::NVFP4) return scaling == Scaling{kWholeRow};
  return scaling.group > 0 && scaling.group % 32 == 0 && !is_quantized(scaling.type) &&
         !(format == Format::F8_E4M3 ? scaling.has_zeros : scaling.fp8_inputs);
}

Planes Encoding::planes(int64_t cols) const {
  const auto groups = static_cast<int>(scaling.group > 0 ? ceil_div(cols, scaling.group) : 0);
  const int64_t scales_at = bytes_for(format, cols);
  const int64_t zeros_at = scales_at + round_up(bytes_for(scaling.type, groups), 4);
  const int64_t row_bytes = zeros_at + (scaling.has_zeros ? round_up(groups, 4) : 0);
  const int default_zero = format == Format::INT4 ? 8 : format == Format::INT8 ? 128 : 0;
  return {scaling, groups, default_zero, scales_at, zeros_at, row_bytes};
}

std::string Encoding::name() const {
  const bool has_groups = scaling.group > 0 && scaling.group != kWholeRow;
  const std::string detail =
      (has_groups ? str("g{}", scaling.group) : "") + (scaling.has_zeros ? "z" : "");
  return str("{}{}{}", info(format).name, detail.empty() ? "" : "_", detail);
}

void decode(const Encoding& encoding, int64_t cols, std::span<const std::byte> rows,
            std::span<float> out) {
  const int64_t group = encoding.scaling.group;
  if (group == 0) return decode(encoding.format, rows, out);
  const Planes planes = encoding.planes(cols);
  for (; !out.empty(); out = out.subspan(cols), rows = rows.subspan(planes.row_bytes)) {
    decode(encoding.format, rows, out.first(cols));
    const auto* row = reinterpret_cast<const uint8_t*>(rows.data());
    for (int g = 0; g < planes.groups; ++g) {
      const float scale = planes.scale(row, g);
      const auto shift = static_cast<float>(planes.zero(row, g) - planes.default_zero);
      for (float& value : out.subspan(g * group, std::min(group, cols - g * group))) {
        value = scale * (value - shift);
      }
    }
  }
}

}  // namespace lanner
