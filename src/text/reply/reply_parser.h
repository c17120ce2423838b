#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lanner {

struct ReplyEvent {
  enum class Kind : uint8_t {
    Content,
    Reasoning,
    ToolCall,   // begins a call; the text is the function's whole name
    Arguments,  // more of the latest call's JSON arguments, which a cut reply leaves unfinished
  };

  Kind kind = Kind::Content;
  std::string text;  // never empty, and never part of a character
  bool operator==(const ReplyEvent&) const = default;
};

// Separates one reply into its parts as it streams. With neighbours of one kind joined, the events
// are the same however the text was divided. No output of a model makes it throw.
class ReplyParser {
 public:
  virtual ~ReplyParser() = default;

  // Takes whole characters. What may yet become markup is held back.
  virtual std::vector<ReplyEvent> push(std::string_view text) = 0;
  // What was held back, once the reply has ended.
  virtual std::vector<ReplyEvent> finish() = 0;
};

}  // namespace lanner
