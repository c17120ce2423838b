#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "media/image.h"

namespace lanner {

inline constexpr int64_t kMaxImageBytes = 64 << 20;
inline constexpr int64_t kMaxImagePixels = 8192 * 8192;
inline constexpr int kMaxImageSide = 65500;

// A JPEG, PNG or WebP file whose header has been checked. Copies share the bytes.
class ImageFile {
 public:
  // Reads only the header. Another type of file, or one past the limits, is an InvalidRequest that
  // starts with `name`: a path, or the place in a request.
  ImageFile(std::string bytes, std::string name);

  const std::string& name() const { return name_; }
  std::string_view bytes() const { return *bytes_; }
  std::string_view media_type() const;  // such as "image/png"
  // The size that decode() gives.
  ImageSize size() const { return size_; }
  // What decode() has to read, even if it then shrinks the picture.
  int64_t stored_pixels() const { return stored_pixels_; }

  // Makes size() and decode() fit a square of this side, in the same proportions.
  void shrink_to_fit(int side);

  // The picture as a viewer shows it: turned upright by its EXIF data, and on white where it is
  // transparent. An animation gives its first frame. Damage is an InvalidRequest.
  Image decode() const;

 private:
  std::shared_ptr<const std::string> bytes_;
  std::string name_;
  ImageSize size_;
  int64_t stored_pixels_ = 0;
  int orientation_ = 1;
};

}  // namespace lanner
