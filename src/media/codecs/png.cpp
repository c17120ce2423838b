#include <png.h>

#include <new>
#include <string_view>
#include <vector>

#include "media/codecs/codec.h"
#include "media/orientation.h"

namespace lanner {
namespace {

class PngReader {
 public:
  explicit PngReader(std::string_view bytes) : unread_(bytes) {}
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;

  ImageHeader read_header() {
    trap_.run([&] {
      png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, on_error, on_warning);
      info_ = png_create_info_struct(png_);
      if (!info_) throw std::bad_alloc();
      png_set_read_fn(png_, this, on_read);
      png_set_user_limits(png_, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // ImageFile has the limits
      // Text and colour profiles are compressed, and could take far more than the picture does.
      png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
      png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_AS_DEFAULT,
                                  reinterpret_cast<png_const_bytep>("eXIf"), 1);
      png_read_info(png_, info_);
    });
    ImageHeader header{{static_cast<int>(png_get_image_width(png_, info_)),
                        static_cast<int>(png_get_image_height(png_, info_))}};
    png_uint_32 length = 0;
    if (png_bytep exif = nullptr; png_get_eXIf_1(png_, info_, &length, &exif)) {
      header.orientation = exif_orientation({reinterpret_cast<const char*>(exif), length});
    }
    return header;
  }

  Image decode() {
    Image image(read_header().size);
    const auto [width, height] = image.size;
    int passes = 1;
    trap_.run([&] {
      png_set_expand(png_);
      png_set_strip_16(png_);
      png_set_gray_to_rgb(png_);
      passes = png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
    });
    const bool alpha = png_get_channels(png_, info_) == 4;
    // Each pass of an interlaced file adds to the rows of the passes before it.
    const size_t kept_rows = passes > 1 ? height : 1;
    std::vector<uint8_t> rgba(alpha ? kept_rows * width * 4 : 0);
    trap_.run([&] {
      for (int pass = 1; pass <= passes; ++pass) {
        for (int y = 0; y < height; ++y) {
          uint8_t* row = alpha ? &rgba[y % kept_rows * width * 4] : image.row(y);
          png_read_row(png_, row, nullptr);
          if (alpha && pass == passes) flatten_on_white(row, width, image.row(y));
        }
      }
    });
    return image;
  }

 private:
  static void on_error(png_structp png, const char* message) {
    static_cast<PngReader*>(png_get_error_ptr(png))->trap_.leave(message);
  }

  static void on_warning(png_structp /*png*/, const char* /*message*/) {}

  static void on_read(png_structp png, png_bytep out, size_t count) {
    std::string_view& unread = static_cast<PngReader*>(png_get_io_ptr(png))->unread_;
    if (count > unread.size()) png_error(png, kCutShort);
    unread.remove_prefix(unread.copy(reinterpret_cast<char*>(out), count));
  }

  std::string_view unread_;
  png_structp png_ = nullptr;
  png_infop info_ = nullptr;
  CodecTrap trap_;
};

}  // namespace

const Codec kPngCodec{
    .name = "PNG",
    .media_type = "image/png",
    .read_header = [](std::string_view bytes) { return PngReader(bytes).read_header(); },
    .decode = [](std::string_view bytes) { return PngReader(bytes).decode(); },
};

}  // namespace lanner
