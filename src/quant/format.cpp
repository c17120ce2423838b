#include "quant/format.h"

#include <cstring>

#include "quant/grid_traits.h"
#include "quant/grids.h"

namespace lanner {
namespace {

template <class Tag>
void decode_blocks(const uint8_t* __restrict block, float* __restrict out, size_t count) {
  using T = Traits<Tag::kFormat>;
  [[maybe_unused]] const int8_t* grid = grid_of(Tag::kFormat).data();
  for (size_t first = 0; first < count; first += Tag::kBlockWeights) {
    for (int g = 0; g < Tag::kBlockWeights / T::kGroup; ++g) {
      const float scale = T::scale(block, g), offset = T::offset(block, g);
      [[maybe_unused]] uint64_t run = 0;
      for (int i = g * T::kGroup; i < (g + 1) * T::kGroup; ++i) {
        float value = 0;
        if constexpr (kUsesGrid<Tag::kFormat>) {
          if (i % 8 == 0) run = run_of<Tag::kFormat>(block, i / 8, grid);
          value = static_cast<int8_t>(run >> i % 8 * 8);
        } else {
          value = static_cast<float>(T::value(T::code(block, i)));
        }
        out[first + i] = scale * value - offset;
      }
    }
    block += Tag::kBlockBytes;
  }
}

template <float (*Widen)(uint16_t)>
void decode_halves(const uint8_t* bytes, std::span<float> out) {
  for (size_t i = 0; i < out.size(); ++i) {
    out[i] = Widen(static_cast<uint16_t>(bytes[2 * i] | bytes[2 * i + 1] << 8));
  }
}

}  // namespace

void decode(Format format, std::span<const std::byte> blocks, std::span<float> out) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(blocks.data());
  if (format == Format::F32) {
    std::memcpy(out.data(), bytes, out.size_bytes());
  } else if (format == Format::F16) {
    decode_halves<f16_to_float>(bytes, out);
  } else if (format == Format::BF16) {
    decode_halves<bf16_to_float>(bytes, out);
  } else {
    with_block_format(format,
                      [&]<class Tag>(Tag) { decode_blocks<Tag>(bytes, out.data(), out.size()); });
  }
}

}  // namespace lanner
