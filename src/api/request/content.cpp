#include "api/request/content.h"

#include "api/request/images.h"
#include "base/error.h"
#include "base/json.h"

namespace lanner {
namespace {

// Each API has its own name for the same thing, and the prompt should not depend on which.
std::string media_kind(std::string_view type) {
  for (const char* kind : {"image", "audio", "video", "file"}) {
    if (type.find(kind) != type.npos) return kind;
  }
  return type == "document" ? "file" : std::string(type.substr(0, 40));
}

// Wherever its API puts it: a URL, a data: URL or base64. Empty if the part has none.
std::string image_address(const RequestField& part) {
  const RequestField url = part["image_url"], source = part["source"];
  if (url) return (url.is_string() ? url : url["url"]).string_or_empty();
  for (const RequestField& place :
       {source["data"], source["url"], part["url"], part["image"], part["data"]}) {
    if (place) return place.string();
  }
  return "";
}

// A document or a search result, under the lines that say what it is.
std::string with_headings(const RequestField& part, std::initializer_list<const char*> headings,
                          const std::string& body) {
  std::string text;
  for (const char* heading : headings) {
    const std::string line = part[heading].string_or_empty();
    if (!line.empty()) text += str("{}: {}\n", heading, line);
  }
  return text + body;
}

}  // namespace

MediaRule::MediaRule(std::span<const RequestField> messages) {
  for (const RequestField& message : messages) {
    const std::string role = message["role"].string_or_empty();
    const RequestField type = message["type"];
    if (role == "user") newest_ = &message.json();
    if (role == "tool" || role == "function" ||
        (type.is_string() && type.string().ends_with("_output"))) {
      newest_ = nullptr;
    }
  }
}

Media MediaRule::of(const RequestField& message) const {
  const std::string role = message["role"].string_or_empty();
  const bool instructs = role == "system" || role == "developer";
  return instructs || &message.json() == newest_ ? Media::Refuse : Media::Omit;
}

std::string read_part_text(const RequestField& part, Media media) {
  if (part.is_string()) return part.string();
  const std::string type = part["type"].string();
  for (const char* text : {"text", "input_text", "output_text", "reasoning_text", "summary_text"}) {
    if (type == text) return part["text"].string();
  }
  if (type == "refusal") return part["refusal"].string();
  if (type == "thinking") return read_content_text(part["thinking"].required(), media, "\n");
  if (type == "compaction") return part["content"].string_or_empty();
  if (type == "tool_addition" || type == "tool_removal") {
    part.reject(str("is of type {}, which is not supported; change the list of tools", type));
  }
  if (type == "search_result" || type == "document") {
    const RequestField cites = part["citations"]["enabled"];
    if (media == Media::Refuse && cites.flag(false)) {
      cites.reject(str("is not supported: the model reads a {}, but cannot cite it", type));
    }
  }
  if (type == "search_result") {
    return with_headings(part, {"title", "source"},
                         read_content_text(part["content"], media, "\n"));
  }
  if (type == "document") {
    const RequestField source = part["source"];
    const std::string form = source["type"].string_or_empty();
    if (form == "text" || form == "content") {
      const RequestField body = source[form == "text" ? "data" : "content"].required();
      return with_headings(part, {"title", "context"}, read_content_text(body, media, "\n"));
    }
  }
  const std::string kind = media_kind(type);
  if (media == Media::Omit) return str("[{} omitted: this model cannot read it]", kind);
  if (kind == "image") part.reject("is an image, in a place that takes only text");
  part.reject(str("is of type {:.40}, which this model cannot read", type));
}

Json read_content_part(const RequestField& part, Media media) {
  const std::string type = part.is_string() ? "text" : part["type"].string();
  if (media_kind(type) == "image") {
    const RequestField url = part["image_url"];
    const RequestField detail = url && !url.is_string() ? url["detail"] : part["detail"];
    return image_part(image_address(part), part.name(), media, detail.json() == "low");
  }
  std::string text = read_part_text(part, media);
  return type == "thinking" ? Json{{"type", "thinking"}, {"thinking", std::move(text)}}
                            : text_part(std::move(text));
}

Json read_content(const RequestField& content, Media media) {
  if (!content.is_list()) return read_content_text(content, media, "");
  Json parts = Json::array();
  for (const RequestField& part : content.items()) parts.push_back(read_content_part(part, media));
  return parts;
}

std::string read_content_text(const RequestField& content, Media media,
                              std::string_view separator) {
  if (!content || content.is_string()) return content.string_or_empty();
  if (!content.is_list()) content.reject("must be a string or a list of parts");
  std::string joined;
  for (const RequestField& part : content.items()) {
    if (!joined.empty()) joined += separator;
    joined += read_part_text(part, media);
  }
  return joined;
}

Json text_part(std::string text) { return {{"type", "text"}, {"text", std::move(text)}}; }

}  // namespace lanner
