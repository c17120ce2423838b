#pragma once

#include <span>
#include <string>
#include <string_view>
#include <variant>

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
}  // namespace normalize

using NormalizerStep = std::variant<normalize::Unicode, normalize::Lowercase, normalize::Prepend,
                                    normalize::Replace, normalize::Strip>;

std::string normalized(std::span<const NormalizerStep> steps, std::string_view text);

// Without Unicode white space at that end.
std::string_view strip_left(std::string_view text);
std::string_view strip_right(std::string_view text);

}  // namespace lanner
