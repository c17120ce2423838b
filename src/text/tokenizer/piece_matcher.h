#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "text/tokenizer/vocabulary_spec.h"

namespace lanner {

// WordPiece and Unigram, which both look for a word's parts in the vocabulary, with no merges.
class PieceMatcher {
 public:
  // No word is ever encoded as a `reserved` token, the unknown one aside.
  PieceMatcher(VocabularySpec spec, std::vector<bool> reserved);

  const PieceTable& pieces() const { return spec_.pieces; }
  // Or kNoToken.
  Token byte_token(uint8_t byte) const;

  // Holds the memory that one thread needs from word to word.
  class Encoder {
   public:
    explicit Encoder(const PieceMatcher& matcher) : matcher_(matcher) {}
    void encode(std::string_view word, std::vector<Token>& out);

   private:
    // The best way to cut the word's start, by the last piece.
    struct Path {
      double score = 0;
      int bytes = 0;
      Token token = kNoToken;
    };

    void take_longest_pieces(std::string_view word, std::vector<Token>& out);
    void find_likeliest_paths(std::string_view word);
    void emit_path(std::string_view word, std::vector<Token>& out) const;

    const PieceMatcher& matcher_;
    std::string piece_;
    std::vector<Path> paths_;  // by where they end
  };

 private:
  Token find(std::string_view piece) const;
  size_t longest_from(std::string_view text) const {
    return std::min(longest_[static_cast<uint8_t>(text[0])], text.size());
  }

  VocabularySpec spec_;
  std::vector<bool> reserved_;
  std::array<size_t, 256> longest_{};  // piece, in bytes, by the first of them
  double unknown_score_ = 0;
};

}  // namespace lanner
