#include "api/request/images.h"

#include <chrono>
#include <utility>

#include "base/ascii.h"
#include "base/base64.h"
#include "base/json.h"
#include "base/option_name.h"
#include "hub/fetch.h"

namespace lanner {
namespace {

constexpr int kLowDetailSide = 512;  // as OpenAI defines it
constexpr std::chrono::seconds kDownloadTime{20};

// The image parts of a chat, which may be const.
template <class Chat>
std::vector<Chat*> image_parts_of(Chat& chat) {
  std::vector<Chat*> found;
  for (Chat& message : chat.at("messages")) {
    const auto content = message.find("content");
    if (content == message.end() || !content->is_array()) continue;
    for (Chat& part : *content) {
      if (part.at("type") == "image") found.push_back(&part);
    }
  }
  return found;
}

void check_image_totals(std::span<const ImageFile> images) {
  if (images.size() > kMaxImages) {
    fail<InvalidRequest>("a request may have at most {} images", kMaxImages);
  }
  int64_t pixels = 0;
  for (const ImageFile& image : images) pixels += image.stored_pixels();
  if (pixels > kMaxPixelsOfRequest) {
    fail<InvalidRequest>("a request's images may have at most {} pixels in all; scale them down",
                         kMaxPixelsOfRequest);
  }
}

// Gets the files of one request's parts.
class ImageReader {
 public:
  explicit ImageReader(const ImageSources& sources)
      : sources_(sources), unused_(sources.attached) {}

  ImageFile read(const RequestField& part) {
    const std::string_view address = part["address"].string();
    const std::string name = part["name"].string();
    ImageFile image =
        address.empty() ? next_attached(name) : ImageFile(bytes_at(address, name), name);
    if (part["low_detail"].flag(false)) image.shrink_to_fit(kLowDetailSide);
    return image;
  }

  void finish() const {
    if (unused_.empty()) return;
    fail<InvalidRequest>("{} is in no message; add an image before the message that shows it",
                         unused_.front().name());
  }

 private:
  ImageFile next_attached(const std::string& name) {
    if (unused_.empty()) {
      fail<InvalidRequest>(
          "{} is an image without data; give its bytes in base64, since no file is read or stored "
          "for a request",
          name);
    }
    return std::exchange(unused_, unused_.subspan(1)).front();
  }

  std::string bytes_at(std::string_view address, const std::string& name) {
    constexpr size_t kLongestScheme = 8;
    const std::string start = lower_case(std::string(address.substr(0, kLongestScheme)));
    if (start.starts_with("http:") || start.starts_with("https:")) return download(address, name);
    if (start.starts_with("data:")) address.remove_prefix(address.find(',') + 1);
    try {
      return from_base64(address, name);
    } catch (const Error&) {
      fail<InvalidRequest>(
          "{} is not base64 or a data: URL of base64, and no file is read for a request", name);
    }
  }

  std::string download(std::string_view url, const std::string& name) {
    if (!sources_.hosts || sources_.hosts->empty()) {
      fail<InvalidRequest>(
          "{} is a URL, which is not fetched; give the image itself{}", name,
          sources_.hosts ? " in base64, or start the server with " + option_name("allow_image_host")
                         : "");
    }
    try {
      std::string bytes =
          fetch_from_allowed_host(std::string(url), {*sources_.hosts, bytes_left_, deadline_});
      bytes_left_ -= std::ssize(bytes);
      return bytes;
    } catch (const Error& error) {
      fail<InvalidRequest>("{} cannot be fetched: {}", name, error.what());
    }
  }

  const ImageSources& sources_;
  std::span<const ImageFile> unused_;
  int64_t bytes_left_ = kMaxImageBytes;
  const std::chrono::steady_clock::time_point deadline_ =
      std::chrono::steady_clock::now() + kDownloadTime;
};

}  // namespace

Json image_part(std::string address, std::string name, Media media, bool low_detail) {
  return {{"type", "image"},
          {"address", std::move(address)},
          {"name", std::move(name)},
          {"may_omit", media == Media::Omit},
          {"low_detail", low_detail}};
}

bool has_images(const Json& chat) { return !image_parts_of(chat).empty(); }

std::vector<ImageFile> take_images(Json& chat, const ModelText& model,
                                   const ImageSources& sources) {
  const std::vector<Json*> parts = image_parts_of(chat);
  std::vector<ImageFile> images;
  if (!model.why_no_images.empty() && !parts.empty()) {
    for (Json* part : parts) {
      if (part->at("may_omit") != true) {
        fail<InvalidRequest>("{} is an image, and {}", part->at("name").get<std::string>(),
                             model.why_no_images);
      }
      *part = text_part("[image omitted: this model reads only text]");
    }
    return images;
  }
  ImageReader reader(sources);
  for (Json* part : parts) {
    images.push_back(reader.read(RequestField(*part)));
    check_image_totals(images);
    *part = {{"type", "image"}};
  }
  reader.finish();
  return images;
}

void take_images(Request& request, const ModelText& model, const ImageSources& sources) {
  if (!sources.attached.empty() && !model.why_no_images.empty()) {
    fail<InvalidRequest>("{} cannot be shown: {}", sources.attached[0].name(), model.why_no_images);
  }
  if (!request.chat) {
    check_image_totals(sources.attached);
    request.images.assign(sources.attached.begin(), sources.attached.end());
  } else if (!sources.attached.empty() || has_images(*request.chat)) {
    Json chat = *request.chat;
    request.images = take_images(chat, model, sources);
    request.chat = std::make_shared<const Json>(std::move(chat));
  }
}

std::vector<Token> encode_with_images(Json chat, const ModelText& model,
                                      const ImageSources& sources) {
  const std::vector<ImageFile> images = take_images(chat, model, sources);
  return model.encode_chat(chat, images);
}

}  // namespace lanner
