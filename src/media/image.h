#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace lanner {

struct ImageSize {
  int width = 0;
  int height = 0;

  int64_t area() const { return int64_t{width} * height; }
  bool operator==(const ImageSize&) const = default;
};

// Rows from the top, without padding; each pixel is red, green and blue, a byte each.
struct Image {
  static constexpr int kChannels = 3;

  ImageSize size;
  std::vector<uint8_t> pixels;

  Image() = default;
  explicit Image(ImageSize of) : size(of), pixels(of.area() * kChannels) {}

  size_t row_bytes() const { return static_cast<size_t>(size.width) * kChannels; }
  uint8_t* row(int y) { return pixels.data() + y * row_bytes(); }
  const uint8_t* row(int y) const { return pixels.data() + y * row_bytes(); }
};

// SHA-256 of the size and the pixels. Caches trust it, so nobody may be able to make two agree.
using ImageDigest = std::array<uint8_t, 32>;
ImageDigest digest_of(const Image& image);

}  // namespace lanner
