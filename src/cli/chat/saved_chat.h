#pragma once

#include <optional>
#include <string>

#include "base/json.h"

namespace lanner {

// What /save writes and /load reads.
struct SavedChat {
  std::optional<std::string> system;
  Json messages = Json::array();   // as a chat completion has them, with images as data: URLs
  Json settings = Json::object();  // request fields
};

// Replaces only a file that is itself a saved chat, and never leaves half of one.
void save_chat(const SavedChat& chat, const std::string& path);
SavedChat load_chat(const std::string& path);

}  // namespace lanner
