#include "media/image_file.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "media/codecs/codec.h"
#include "media/orientation.h"
#include "media/resize.h"

namespace lanner {
namespace {

using namespace std::string_view_literals;

struct Signature {
  size_t offset;
  std::string_view bytes;
  std::string_view type;

  bool begins(std::string_view file) const {
    return file.substr(std::min(offset, file.size())).starts_with(bytes);
  }
};

// Only so that a refusal can say what the file is.
constexpr Signature kOtherTypes[] = {
    {0, "GIF8", "a GIF"},          {0, "BM", "a BMP"},
    {0, "II*\0"sv, "a TIFF"},      {0, "MM\0*"sv, "a TIFF"},
    {4, "ftypavi", "an AVIF"},     {4, "ftyphe", "a HEIC"},
    {4, "ftypmif1", "a HEIC"},     {4, "ftyp", "a video"},
    {0, "\xFF\x0A", "a JPEG XL"},  {4, "JXL ", "a JPEG XL"},
    {4, "jP  ", "a JPEG 2000"},    {0, "\0\0\1\0"sv, "an ICO"},
    {0, "%PDF", "a PDF"},          {0, "<svg", "an SVG"},
    {0, "<?xml", "an SVG or XML"}, {0, "<!DOCTYPE html", "an HTML"},
};

const Codec& codec_for(std::string_view bytes, const std::string& name) {
  if (bytes.starts_with("\xFF\xD8\xFF")) return kJpegCodec;
  if (bytes.starts_with("\x89PNG")) return kPngCodec;
  if (bytes.starts_with("RIFF") && Signature{8, "WEBP"}.begins(bytes)) return kWebpCodec;
  if (bytes.empty()) fail<InvalidRequest>("{} is empty", name);
  for (const Signature& other : kOtherTypes) {
    if (other.begins(bytes)) {
      fail<InvalidRequest>("{} is {} file; convert it to JPEG, PNG or WebP", name, other.type);
    }
  }
  fail<InvalidRequest>("{} is not a JPEG, PNG or WebP image", name);
}

template <class Result>
Result read_with(Result (*Codec::*step)(std::string_view), std::string_view bytes,
                 const std::string& name) {
  const Codec& codec = codec_for(bytes, name);
  try {
    return (codec.*step)(bytes);
  } catch (const Error& error) {
    fail<InvalidRequest>("{} cannot be read as {}: {}", name, codec.name, error.what());
  }
}

}  // namespace

ImageFile::ImageFile(std::string bytes, std::string name)
    : bytes_(std::make_shared<const std::string>(std::move(bytes))), name_(std::move(name)) {
  if (std::ssize(*bytes_) > kMaxImageBytes) {
    fail<InvalidRequest>("{} is too large; an image may have at most {} MiB", name_,
                         kMaxImageBytes >> 20);
  }
  const ImageHeader header = read_with(&Codec::read_header, *bytes_, name_);
  orientation_ = header.orientation;
  size_ = upright_size(header.size, orientation_);
  stored_pixels_ = size_.area();
  if (stored_pixels_ > kMaxImagePixels || std::max(size_.width, size_.height) > kMaxImageSide) {
    fail<InvalidRequest>(
        "{} is {}x{} pixels; an image may have at most {} pixels, and {} on a side. Scale it down",
        name_, size_.width, size_.height, kMaxImagePixels, kMaxImageSide);
  }
}

std::string_view ImageFile::media_type() const { return codec_for(*bytes_, name_).media_type; }

void ImageFile::shrink_to_fit(int side) {
  const int longest = std::max(size_.width, size_.height);
  if (longest <= side) return;
  for (int* length : {&size_.width, &size_.height}) {
    *length =
        static_cast<int>(std::max<int64_t>((int64_t{*length} * side + longest / 2) / longest, 1));
  }
}

Image ImageFile::decode() const {
  Image image = turn_upright(read_with(&Codec::decode, *bytes_, name_), orientation_);
  if (image.size != size_) image = resize(image, size_, Resampling::kBicubic);
  return image;
}

}  // namespace lanner
