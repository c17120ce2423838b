// Models were trained on what Pillow gives, so this keeps its arithmetic: one axis at a time, with
// weights in fixed point and bytes between the passes.

#include "media/resize.h"

#include <algorithm>
#include <cassert>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>
#include <span>
#include <vector>

namespace lanner {
namespace {

constexpr int kWeightBits = 22;

// How far the filter reaches to each side, in pixels.
double filter_radius(Resampling resampling) {
  switch (resampling) {
    case Resampling::kBilinear: return 1;
    case Resampling::kBicubic: return 2;
    case Resampling::kLanczos: return 3;
  }
  return 0;
}

double sinc(double x) {
  return x == 0 ? 1 : std::sin(x * std::numbers::pi) / (x * std::numbers::pi);
}

double filter_at(Resampling resampling, double x) {
  if (x >= filter_radius(resampling)) return 0;
  switch (resampling) {
    case Resampling::kBilinear: return 1 - x;
    case Resampling::kBicubic:  // Keys's cubic, with a = -1/2
      return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;
    case Resampling::kLanczos: return sinc(x) * sinc(x / 3);
  }
  return 0;
}

// One line of the result, as a weighted sum of the source's lines from `first` on.
struct Blend {
  int first = 0;
  std::vector<int32_t> weights;
};

std::vector<Blend> plan_blends(int from, int to, Resampling resampling) {
  const double scale = static_cast<double>(from) / to;
  // Shrinking widens the filter, which is what removes aliasing.
  const double stretch = std::max(scale, 1.0), radius = filter_radius(resampling) * stretch;
  std::vector<Blend> blends(to);
  std::vector<double> exact;
  for (int i = 0; i < to; ++i) {
    const double centre = (i + 0.5) * scale;
    const int first = std::max<int>(std::lround(centre - radius), 0);
    const int end = std::min<int>(std::lround(centre + radius), from);
    exact.clear();
    for (int line = first; line < end; ++line) {
      exact.push_back(filter_at(resampling, std::abs((line - centre + 0.5) * (1 / stretch))));
    }
    const double total = std::accumulate(exact.begin(), exact.end(), 0.0);
    blends[i].first = first;
    for (const double weight : exact) {
      blends[i].weights.push_back(std::lround(weight / total * (1 << kWeightBits)));
    }
  }
  return blends;
}

// Blends `count` neighbouring bytes of lines that are `stride` apart. A run's sums fit in
// registers.
constexpr size_t kRunBytes = 64;
[[gnu::always_inline]] inline void blend_run(const uint8_t* source, size_t stride,
                                             std::span<const int32_t> weights, size_t count,
                                             uint8_t* __restrict out) {
  int32_t sums[kRunBytes];
  for (size_t i = 0; i < count; ++i) sums[i] = 1 << (kWeightBits - 1);
  for (size_t line = 0; line < weights.size(); ++line) {
    for (size_t i = 0; i < count; ++i) sums[i] += source[line * stride + i] * weights[line];
  }
  for (size_t i = 0; i < count; ++i) out[i] = std::min(std::max(sums[i] >> kWeightBits, 0), 255);
}

[[gnu::always_inline]] inline void blend_lines_portable(const uint8_t* source, size_t line_bytes,
                                                        std::span<const Blend> blends,
                                                        uint8_t* out) {
  for (const Blend& blend : blends) {
    const uint8_t* first = source + blend.first * line_bytes;
    size_t at = 0;
    for (; at + kRunBytes <= line_bytes; at += kRunBytes) {
      blend_run(first + at, line_bytes, blend.weights, kRunBytes, out + at);
    }
    if (at < line_bytes)
      blend_run(first + at, line_bytes, blend.weights, line_bytes - at, out + at);
    out += line_bytes;
  }
}

#if defined(__x86_64__)
// The baseline instruction set cannot multiply vectors of 32-bit integers.
[[gnu::target("avx2")]] void blend_lines_with_avx2(const uint8_t* source, size_t line_bytes,
                                                   std::span<const Blend> blends, uint8_t* out) {
  blend_lines_portable(source, line_bytes, blends, out);
}
#endif

void blend_lines(const uint8_t* source, size_t line_bytes, std::span<const Blend> blends,
                 uint8_t* out) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return blend_lines_with_avx2(source, line_bytes, blends, out);
#endif
  blend_lines_portable(source, line_bytes, blends, out);
}

Image resize_height(const Image& image, int height, Resampling resampling) {
  Image resized({image.size.width, height});
  blend_lines(image.pixels.data(), image.row_bytes(),
              plan_blends(image.size.height, height, resampling), resized.pixels.data());
  return resized;
}

// Swaps the axes of `rows` by `columns` pixels. The strides are in bytes.
void transpose_pixels(const uint8_t* source, size_t source_stride, int rows, int columns,
                      uint8_t* out, size_t out_stride) {
  for (int column = 0; column < columns; ++column) {
    for (int row = 0; row < rows; ++row) {
      std::memcpy(out + column * out_stride + row * Image::kChannels,
                  source + row * source_stride + column * Image::kChannels, Image::kChannels);
    }
  }
}

// A band of rows is turned on its side, so that its columns blend as whole vectors, like rows.
Image resize_width(const Image& image, int width, Resampling resampling) {
  constexpr int kBandRows = kRunBytes / Image::kChannels;
  Image resized({width, image.size.height});
  const std::vector<Blend> blends = plan_blends(image.size.width, width, resampling);
  std::vector<uint8_t> columns(image.size.width * kRunBytes), blended(width * kRunBytes);
  for (int top = 0; top < image.size.height; top += kBandRows) {
    const int rows = std::min(kBandRows, image.size.height - top);
    transpose_pixels(image.row(top), image.row_bytes(), rows, image.size.width, columns.data(),
                     kRunBytes);
    blend_lines(columns.data(), kRunBytes, blends, blended.data());
    transpose_pixels(blended.data(), kRunBytes, width, rows, resized.row(top), resized.row_bytes());
  }
  return resized;
}

}  // namespace

Image resize(const Image& image, ImageSize size, Resampling resampling) {
  assert(image.size.area() > 0 && size.width > 0 && size.height > 0);
  if (size == image.size) return image;
  if (size.width == image.size.width) return resize_height(image, size.height, resampling);
  if (size.height == image.size.height) return resize_width(image, size.width, resampling);
  // The order changes the rounding. This is Pillow's since version 13, and it keeps the picture
  // between the passes no larger than the source or the result.
  const int rows_lost = image.size.height - size.height;
  if (rows_lost > 0 && rows_lost > 2 * (image.size.width - size.width)) {
    return resize_width(resize_height(image, size.height, resampling), size.width, resampling);
  }
  return resize_height(resize_width(image, size.width, resampling), size.height, resampling);
}

}  // namespace lanner
