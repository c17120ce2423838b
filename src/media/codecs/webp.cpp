#include <webp/demux.h>

#include <memory>
#include <string_view>

#include "media/codecs/codec.h"
#include "media/orientation.h"

namespace lanner {
namespace {

WebPData webp_data(std::string_view bytes) {
  return {reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()};
}

ImageHeader read_webp_header(std::string_view bytes) {
  const WebPData data = webp_data(bytes);
  WebPDemuxState state = WEBP_DEMUX_PARSE_ERROR;
  const std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> file(WebPDemuxPartial(&data, &state),
                                                                  WebPDemuxDelete);
  if (state == WEBP_DEMUX_PARSE_ERROR) fail("its header is damaged");
  if (!file || state != WEBP_DEMUX_DONE) throw Error(kCutShort);
  ImageHeader header{{static_cast<int>(WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_WIDTH)),
                      static_cast<int>(WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_HEIGHT))}};
  if (WebPChunkIterator exif; WebPDemuxGetChunk(file.get(), "EXIF", 1, &exif)) {
    header.orientation =
        exif_orientation({reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size});
    WebPDemuxReleaseChunkIterator(&exif);
  }
  return header;
}

// The decoder of animations reads a still picture as one frame.
Image decode_webp(std::string_view bytes) {
  const WebPData data = webp_data(bytes);
  const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> decoder(
      WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  WebPAnimInfo canvas;
  uint8_t* rgba = nullptr;
  int milliseconds = 0;
  if (!decoder || !WebPAnimDecoderGetInfo(decoder.get(), &canvas) ||
      !WebPAnimDecoderGetNext(decoder.get(), &rgba, &milliseconds)) {
    fail("its data is damaged");
  }
  Image image({static_cast<int>(canvas.canvas_width), static_cast<int>(canvas.canvas_height)});
  flatten_on_white(rgba, image.size.area(), image.pixels.data());
  return image;
}

}  // namespace

const Codec kWebpCodec{.name = "WebP",
                       .media_type = "image/webp",
                       .read_header = read_webp_header,
                       .decode = decode_webp};

}  // namespace lanner
