#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "text/tokenizer/piece_table.h"

namespace lanner {

struct Merge {
  Token left, right, result;
};

// The pieces, and the rules by which a word is cut into them.
struct VocabularySpec {
  enum class Kind : uint8_t { kBpe, kWordPiece, kUnigram };

  Kind kind = Kind::kBpe;
  PieceTable pieces;
  // BPE has either a list of merges, best first, or as SentencePiece has it a score for each
  // piece, any two neighbours merging that together spell one. Unigram has scores.
  std::vector<Merge> merges;
  std::vector<double> scores;
  bool ignore_merges = false;  // a word that is a piece is that piece, whatever the merges give
  bool byte_fallback = false;  // an unknown character becomes the tokens of its bytes
  Token unknown = kNoToken;    // failing that, this; failing that, it is dropped
  bool fuse_unknown = false;
  int64_t max_word_characters = 100;  // to WordPiece, a longer word is unknown
};

}  // namespace lanner
