// The input is an image file.

#include <string>

#include "fuzz/fuzzing.h"
#include "media/image_file.h"
#include "media/resize.h"

void lanner::fuzz(std::string_view input) {
  const ImageFile file(std::string(input), "the input");
  require(file.size().area() > 0, "an image has pixels");
  if (file.size().area() > 1 << 18) return;  // larger ones are only slower
  const Image image = file.decode();
  require(image.size == file.size(), "the header gives the decoded size");
  const int choice = static_cast<int>(input.size());
  const ImageSize size{1 + choice % 47, 1 + choice % 31};
  require(resize(image, size, static_cast<Resampling>(1 + choice % 3)).size == size,
          "resizing gives the size that was asked for");
}
