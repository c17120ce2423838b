#pragma once

#include <string_view>

namespace lanner {

// How to write calls for a template that does not write them itself, in the form that its model's
// replies are parsed in:  open  head NAME middle ARGUMENTS tail  separator  head ...  close
struct CallText {
  std::string_view open;
  std::string_view head = "<tool_call>\n{\"name\": \"", middle = R"(", "arguments": )";
  std::string_view tail = "}\n</tool_call>", separator = "\n\n";
  std::string_view close;
};

CallText call_text_for(std::string_view chat_template);

// The markup in those forms that a vocabulary may have as special tokens.
inline constexpr std::string_view kCallTextTokens[] = {
    "<|tool_call|>",  "<|/tool_call|>",      "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>", "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"};

}  // namespace lanner
