#pragma once

#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "text/tokenizer/character_map.h"
#include "text/tokenizer/pattern.h"

namespace lanner {

namespace normalize {
struct Unicode {
  bool compose = true;         // NFC rather than NFD
  bool compatibility = false;  // NFKC or NFKD
};
struct Lowercase {};
struct Prepend {
  std::string prefix;
};
struct Replace {
  Pattern pattern;
  std::string replacement;
};
struct Strip {
  bool left = true, right = true;
};
// BERT's: drops control characters and makes all white space plain; spaces out Chinese characters.
struct Clean {
  bool controls = true, chinese = true;
};
}  // namespace normalize

using NormalizerStep =
    std::variant<normalize::Unicode, normalize::Lowercase, normalize::Prepend, normalize::Replace,
                 normalize::Strip, normalize::Clean, CharacterMap>;

// Appends the steps that make up a BertNormalizer.
void add_bert_steps(normalize::Clean clean, bool strip_accents, bool lowercase,
                    std::vector<NormalizerStep>& steps);

std::string normalized(std::span<const NormalizerStep> steps, std::string_view text);

// Without Unicode white space at that end.
std::string_view strip_left(std::string_view text);
std::string_view strip_right(std::string_view text);

}  // namespace lanner
