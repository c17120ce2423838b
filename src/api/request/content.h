#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "text/chat/request_field.h"

// The one parser of a message's content: a string, or a list of any API's parts.

namespace lanner {

// What becomes of a part that the model cannot read: a sound, or an image if it sees none.
enum class Media : uint8_t { Refuse, Omit };

// The user can still take an image out of the newest message, so there it is refused. Elsewhere,
// in the history or in a tool's result, a placeholder lets the conversation go on.
class MediaRule {
 public:
  // The messages or input items of a request, in any API's form.
  explicit MediaRule(std::span<const RequestField> messages);
  Media of(const RequestField& message) const;

 private:
  const Json* newest_ = nullptr;  // null if a tool spoke after the user
};

std::string read_part_text(const RequestField& part, Media media);
// A part of the type text or thinking, as Request::chat has them, or an image_part().
Json read_content_part(const RequestField& part, Media media);
// A string, or a list of such parts.
Json read_content(const RequestField& content, Media media);
std::string read_content_text(const RequestField& content, Media media, std::string_view separator);

Json text_part(std::string text);

}  // namespace lanner
