#include "server/page/chat_page.h"

#include <algorithm>

#include "server/api_error.h"

namespace lanner {
namespace {

// Nothing loads from elsewhere or runs inline, and no string can be parsed as HTML.
constexpr const char* kContentSecurityPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "font-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

const ChatPageFile* find_file(std::string_view path) {
  constexpr std::string_view kFolder = "/page/";
  if (path != "/" && !path.starts_with(kFolder)) return nullptr;
  const std::string_view name = path == "/" ? "index.html" : path.substr(kFolder.size());
  const auto files = chat_page_files();
  const auto found = std::ranges::find(files, name, &ChatPageFile::name);
  return found == files.end() ? nullptr : &*found;
}

const char* content_type_of(std::string_view name) {
  if (name.ends_with(".js")) return "text/javascript; charset=utf-8";
  if (name.ends_with(".css")) return "text/css; charset=utf-8";
  if (name.ends_with(".svg")) return "image/svg+xml";
  if (name.ends_with(".woff2")) return "font/woff2";
  return "text/html; charset=utf-8";
}

}  // namespace

bool is_chat_page_path(std::string_view path) { return find_file(path) != nullptr; }

ServerResponse chat_page_response(std::string_view path) {
  const ChatPageFile* file = find_file(path);
  if (!file) throw ApiError(404, str("the chat page has no file {:.100}", path));
  return {.body = std::string(file->bytes),
          .content_type = content_type_of(file->name),
          .headers = {{"Content-Security-Policy", kContentSecurityPolicy},
                      {"X-Content-Type-Options", "nosniff"},
                      {"Referrer-Policy", "no-referrer"},
                      {"Cache-Control", "no-cache"}}};
}

}  // namespace lanner
