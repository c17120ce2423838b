#pragma once

#include <span>
#include <string_view>

#include "server/http/http.h"

namespace lanner {

struct ChatPageFile {
  std::string_view name, bytes;
};

// The files of src/server/page/assets and of KaTeX, which the build embeds.
std::span<const ChatPageFile> chat_page_files();

// Whether this is "/", or "/page/NAME" for one of those files.
bool is_chat_page_path(std::string_view path);
// Throws a 404 for any other path.
ServerResponse chat_page_response(std::string_view path);

}  // namespace lanner
