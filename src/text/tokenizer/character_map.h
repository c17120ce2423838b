#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lanner {

// SentencePiece's `precompiled_charsmap`: a double-array trie from text to its replacement.
class CharacterMap {
 public:
  explicit CharacterMap(std::string_view bytes);

  // That of the shortest key with which `text` starts.
  std::optional<std::string_view> find(std::string_view text) const;

 private:
  std::vector<uint32_t> units_;
  std::string replacements_;  // each ends in a zero
};

}  // namespace lanner
