#include <cstdio>  // jpeglib.h uses FILE without including it
#include <string_view>
#include <vector>

// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "media/codecs/codec.h"
#include "media/orientation.h"

namespace lanner {
namespace {

// Encoders write about ten. Each costs a pass over the whole picture, however short it is.
constexpr int kMaxJpegScans = 100;
constexpr int kExifMarker = JPEG_APP0 + 1;

class JpegReader {
 public:
  explicit JpegReader(std::string_view bytes) : bytes_(bytes) {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = on_error;
    errors_.emit_message = on_warning;
    progress_.progress_monitor = on_progress;
  }
  ~JpegReader() { jpeg_destroy_decompress(&info_); }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;

  ImageHeader read_header() {
    trap_.run([&] {
      jpeg_create_decompress(&info_);
      info_.progress = &progress_;
      jpeg_mem_src(&info_, reinterpret_cast<const unsigned char*>(bytes_.data()), bytes_.size());
      jpeg_save_markers(&info_, kExifMarker, 0xFFFF);
      jpeg_read_header(&info_, TRUE);
    });
    ImageHeader header{{static_cast<int>(info_.image_width), static_cast<int>(info_.image_height)}};
    for (auto* marker = info_.marker_list; marker; marker = marker->next) {
      const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (!data.starts_with("Exif")) continue;
      header.orientation = exif_orientation(data);
      break;
    }
    return header;
  }

  Image decode() {
    Image image(read_header().size);
    const bool inks = info_.out_color_space == JCS_CMYK;
    if (!inks) info_.out_color_space = JCS_RGB;
    std::vector<uint8_t> ink_row(inks ? image.size.width * 4 : 0);
    trap_.run([&] {
      jpeg_start_decompress(&info_);
      for (int y = 0; y < image.size.height; ++y) {
        JSAMPROW row = inks ? ink_row.data() : image.row(y);
        jpeg_read_scanlines(&info_, &row, 1);
        if (inks) inks_to_rgb(row, image.size.width, image.row(y));
      }
    });
    return image;
  }

 private:
  // Files follow Adobe in storing 255 for no ink.
  static void inks_to_rgb(const uint8_t* cmyk, int count, uint8_t* rgb) {
    for (int x = 0; x < count; ++x) {
      for (int c = 0; c < 3; ++c) rgb[3 * x + c] = (cmyk[4 * x + c] * cmyk[4 * x + 3] + 127) / 255;
    }
  }

  static JpegReader& reader_of(j_common_ptr info) {
    return *static_cast<JpegReader*>(info->client_data);
  }

  static void on_error(j_common_ptr info) {
    char message[JMSG_LENGTH_MAX];
    info->err->format_message(info, message);
    JpegReader& reader = reader_of(info);
    reader.trap_.leave(reader.ended_ ? kCutShort : message);
  }

  // libjpeg only warns where it makes pixels up, and a model would describe those as the picture.
  static void on_warning(j_common_ptr info, int /*level*/) {
    JpegReader& reader = reader_of(info);
    const int code = info->err->msg_code;
    if (code == JWRN_JPEG_EOF) {
      reader.ended_ = true;
      // A plain file that lacks only its end marker is whole; if it lacks more, a warning follows.
      if (reader.info_.progressive_mode || reader.info_.arith_code) on_error(info);
    }
    if (code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC) {
      on_error(info);
    }
  }

  static void on_progress(j_common_ptr info) {
    JpegReader& reader = reader_of(info);
    if (reader.info_.input_scan_number > kMaxJpegScans) reader.trap_.leave("it has too many scans");
  }

  std::string_view bytes_;
  jpeg_decompress_struct info_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  CodecTrap trap_;
  bool ended_ = false;
};

}  // namespace

const Codec kJpegCodec{
    .name = "JPEG",
    .media_type = "image/jpeg",
    .read_header = [](std::string_view bytes) { return JpegReader(bytes).read_header(); },
    .decode = [](std::string_view bytes) { return JpegReader(bytes).decode(); },
};

}  // namespace lanner
