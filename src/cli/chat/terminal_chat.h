#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/chat/line_editor.h"
#include "engine/engine.h"

namespace lanner {

// What the command line says of a conversation, before the user's first message.
struct ChatOpening {
  Request request;   // the settings of every turn
  bool raw = false;  // each message is a prompt of its own, with no template
  std::optional<std::string> system;
  std::string reasoning_effort;
  std::vector<ImageFile> images;  // for the first message
};

// Talks with the user until they leave.
void chat_on_terminal(Engine& engine, LineEditor& editor, const ChatOpening& opening);

// The request for a conversation of one message.
Request single_turn(const Engine& engine, const ChatOpening& opening, const std::string& message);

}  // namespace lanner
