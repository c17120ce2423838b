#include "cli/chat/saved_chat.h"

#include <climits>
#include <filesystem>

#include "base/error.h"
#include "base/os/output_file.h"
#include "cli/input.h"
#include "text/chat/request_field.h"

namespace lanner {
namespace {

// The chat page exports the same format.
constexpr std::string_view kChatFormat = "lanner-chat";
constexpr int kChatVersion = 1;

Json read_chat_file(const std::string& path) {
  Json file = read_json(path);
  if (!file.contains("format") || file["format"] != kChatFormat)
    fail("{} is not a saved chat", path);
  return file;
}

}  // namespace

void save_chat(const SavedChat& chat, const std::string& path) {
  try {
    if (std::error_code ignored; std::filesystem::exists(path, ignored)) read_chat_file(path);
  } catch (const Error&) {
    fail("{} exists and is not a saved chat; choose another name", path);
  }
  Json messages = chat.messages;
  if (chat.system) {
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", *chat.system}});
  }
  const Json whole = {{"format", kChatFormat},
                      {"version", kChatVersion},
                      {"settings", chat.settings},
                      {"messages", std::move(messages)}};
  OutputFile file(path + ".incomplete");
  try {
    file.clear();
    file.append(dump_json(whole) + '\n');
    file.publish(path);
  } catch (const Error&) {
    file.discard();
    throw;
  }
}

SavedChat load_chat(const std::string& path) {
  const Json file = read_chat_file(path);
  const RequestField fields(file, path);
  const int version = *fields["version"].required().integer(1, INT_MAX);
  if (version > kChatVersion) {
    fail("{} has version {} of the format, and this lanner reads {}; upgrade it", path, version,
         kChatVersion);
  }
  SavedChat chat;
  if (fields["settings"]) chat.settings = fields["settings"].object();
  for (const RequestField& message : fields["messages"].required().items()) {
    const bool is_first = chat.messages.empty() && !chat.system;
    if (message["role"].string() == "system" && is_first) {
      chat.system = message["content"].string();
    } else {
      chat.messages.push_back(message.object());
    }
  }
  return chat;
}

}  // namespace lanner
