#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <variant>

#include "text/tokenizer/pattern.h"
#include "text/tokenizer/spelling.h"

namespace lanner {

namespace pre_tokenize {
// What becomes of the text that a pattern matches.
enum class Delimiter : uint8_t {
  kIsolated,
  kRemoved,
  kMergedWithPrevious,
  kMergedWithNext,
  kContiguous
};
struct Split {
  Pattern pattern;
  Delimiter delimiter = Delimiter::kIsolated;
  bool invert = false;  // the delimiters are what lies between the matches
};
struct Spell {
  Spelling spelling;
};
// Puts `space` before a piece that does not start with it.
struct LeadingSpace {
  std::string_view space;
  bool first_piece_only = false;
};
}  // namespace pre_tokenize

using PreTokenizerStep =
    std::variant<pre_tokenize::Split, pre_tokenize::Spell, pre_tokenize::LeadingSpace>;

inline constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// All but white space.
inline constexpr std::string_view kBertWords = R"([\p{P}$+<=>^`|~]|[^\s\p{P}$+<=>^`|~]+)";

// Cuts a text into the words that pieces stay within. `starts_text` is false after an added token.
void for_each_word(std::span<const PreTokenizerStep> steps, std::string_view text, bool starts_text,
                   const std::function<void(std::string_view)>& take);

}  // namespace lanner
