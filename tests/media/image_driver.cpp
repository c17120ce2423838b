// Usage: image_driver FILE [WIDTH HEIGHT RESAMPLING]
// Prints the width, the height and the digest on one line, and then the pixels.

#include <iostream>
#include <string>

#include "base/error.h"
#include "base/os/input_file.h"
#include "media/image_file.h"
#include "media/resize.h"

using namespace lanner;

int main(int argc, char** argv) {
  try {
    const ImageFile file(read_file(argv[1], 2 * kMaxImageBytes), "the image");
    Image image = file.decode();
    if (image.size != file.size()) fail("the header gave another size");
    if (argc == 5) {
      image = resize(image, {std::stoi(argv[2]), std::stoi(argv[3])},
                     static_cast<Resampling>(std::stoi(argv[4])));
    }
    std::cout << image.size.width << ' ' << image.size.height << ' ';
    for (const uint8_t byte : digest_of(image)) std::cout << str("{:02x}", byte);
    std::cout << '\n';
    std::cout.write(reinterpret_cast<const char*>(image.pixels.data()), std::ssize(image.pixels));
  } catch (const InvalidRequest& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
