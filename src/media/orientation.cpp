#include "media/orientation.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace lanner {

int exif_orientation(std::string_view exif) {
  constexpr uint32_t kOrientationTag = 0x112, kLongType = 4;
  constexpr size_t kEntryBytes = 12;
  if (exif.starts_with("Exif")) exif.remove_prefix(std::min<size_t>(6, exif.size()));
  // The rest is a TIFF file: its byte order, 42, and the offset of a list of entries.
  const bool big_endian = exif.starts_with("MM");
  const auto number = [&](size_t offset, size_t bytes) {
    uint32_t value = 0;
    if (offset + bytes > exif.size()) return value;
    for (size_t i = 0; i < bytes; ++i) {
      value = value << 8 | static_cast<uint8_t>(exif[offset + (big_endian ? i : bytes - 1 - i)]);
    }
    return value;
  };
  const size_t list = number(4, 4);
  for (size_t i = 0, entries = number(list, 2); i < entries; ++i) {
    const size_t entry = list + 2 + i * kEntryBytes;
    if (number(entry, 2) != kOrientationTag) continue;
    const uint32_t value = number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

ImageSize upright_size(ImageSize stored, int orientation) {
  return orientation >= 5 ? ImageSize{stored.height, stored.width} : stored;
}

Image turn_upright(Image stored, int orientation) {
  if (orientation == 1) return stored;
  // Which of the stored axes are read backwards; from 5 on, they also trade places.
  const bool from_right = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool from_bottom =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const uint8_t* corner = stored.row(from_bottom ? stored.size.height - 1 : 0) +
                          (from_right ? stored.row_bytes() - Image::kChannels : 0);
  ptrdiff_t x_step = from_right ? -Image::kChannels : Image::kChannels;
  ptrdiff_t y_step = static_cast<ptrdiff_t>(stored.row_bytes()) * (from_bottom ? -1 : 1);
  if (orientation >= 5) std::swap(x_step, y_step);

  Image upright(upright_size(stored.size, orientation));
  // In strips, so that the stored rows that a quarter turn reads across stay in the cache.
  constexpr int kStrip = 64;
  for (int left = 0; left < upright.size.width; left += kStrip) {
    const int right = std::min(left + kStrip, upright.size.width);
    for (int y = 0; y < upright.size.height; ++y) {
      uint8_t* row = upright.row(y);
      for (int x = left; x < right; ++x) {
        std::memcpy(row + x * Image::kChannels, corner + y * y_step + x * x_step, Image::kChannels);
      }
    }
  }
  return upright;
}

}  // namespace lanner
