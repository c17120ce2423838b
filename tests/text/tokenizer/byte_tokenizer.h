#pragma once

#include <string>
#include <vector>

#include "text/tokenizer/spec.h"
#include "text/tokenizer/tokenizer.h"

namespace lanner {

// Ids 0 to 255 are the bytes; `words` follow, then `specials`. Encoding gives single bytes and
// special tokens only.
inline Tokenizer byte_tokenizer(const std::vector<std::string>& words,
                                const std::vector<std::string>& specials) {
  TokenStrings pieces;
  const auto add = [&](std::string_view bytes) {
    std::string piece;
    append_spelled(Spelling::kByteLevel, bytes, piece);
    pieces.set(pieces.size(), piece);
  };
  for (int byte = 0; byte < 256; ++byte) add(std::string(1, static_cast<char>(byte)));
  for (const std::string& word : words) add(word);

  TokenizerSpec spec;
  for (Token id = pieces.size(); const std::string& name : specials) {
    spec.added.push_back({.id = id++, .content = name, .special = true});
  }
  spec.vocabulary.pieces = PieceTable(std::move(pieces));
  spec.pre_tokenizer.emplace_back(pre_tokenize::Spell{Spelling::kByteLevel});
  return Tokenizer(std::move(spec));
}

}  // namespace lanner
