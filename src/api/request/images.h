#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "api/request/content.h"
#include "engine/load/model_text.h"
#include "engine/request.h"

// An image stays inside its message, unread, while a conversation is translated, stored or cut.
// Only at the end is it taken out, into Request::images.

namespace lanner {

inline constexpr int kMaxImages = 256;
inline constexpr int64_t kMaxPixelsOfRequest = 16 * kMaxImagePixels;

// `address` is base64, a data: URL or a web address; if it is empty, the image is one of
// ImageSources::attached. Errors call the image `name`.
Json image_part(std::string address, std::string name, Media media, bool low_detail = false);

bool has_images(const Json& chat);

struct ImageSources {
  std::span<const ImageFile> attached;                // for the parts without an address, in order
  std::optional<std::span<const std::string>> hosts;  // only a server has any to allow
};

// Leaves a bare {"type": "image"} for each image of the chat, and returns their files. For a model
// that sees no images, each becomes what its Media says. Throws InvalidRequest.
std::vector<ImageFile> take_images(Json& chat, const ModelText& model, const ImageSources& sources);
// The same, for the request's chat. A raw prompt gets the attached images.
void take_images(Request& request, const ModelText& model, const ImageSources& sources);

// The prompt of a chat whose images are still inside it.
std::vector<Token> encode_with_images(Json chat, const ModelText& model,
                                      const ImageSources& sources);

}  // namespace lanner
