#pragma once

#include <csetjmp>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.h"
#include "media/image.h"

namespace lanner {

struct ImageHeader {
  ImageSize size;  // as stored
  int orientation = 1;
};

// One type of file. Both functions throw an Error for damage, and neither turns the picture.
struct Codec {
  std::string_view name, media_type;
  ImageHeader (*read_header)(std::string_view bytes);
  Image (*decode)(std::string_view bytes);
};

extern const Codec kJpegCodec, kPngCodec, kWebpCodec;

// Writes `count` RGBA pixels as RGB, on a white background.
inline void flatten_on_white(const uint8_t* rgba, int64_t count, uint8_t* rgb) {
  for (int64_t i = 0; i < count; ++i) {
    const int alpha = rgba[4 * i + 3];
    for (int c = 0; c < 3; ++c) {
      rgb[3 * i + c] = 255 - ((255 - rgba[4 * i + c]) * alpha + 127) / 255;
    }
  }
}

// libjpeg and libpng report an error to a callback that must not return. This carries it past their
// C frames, and then throws it.
class CodecTrap {
 public:
  // The jump skips destructors, so `calls` must own nothing.
  template <class Calls>
  void run(const Calls& calls) {
    if (setjmp(target_) != 0) throw Error(message_);
    calls();
  }

  [[noreturn]] void leave(const char* message) {
    message_ = message;
    std::longjmp(target_, 1);
  }

 private:
  std::jmp_buf target_;
  std::string message_;
};

inline constexpr char kCutShort[] = "the file is cut short";

}  // namespace lanner
