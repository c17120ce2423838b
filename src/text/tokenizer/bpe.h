#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "text/tokenizer/vocabulary_spec.h"

namespace lanner {

// Byte-pair encoding of one word, in time n log n.
class Bpe {
 public:
  // No word is ever encoded as a `reserved` token, which keeps users' text from spelling one.
  Bpe(VocabularySpec spec, std::vector<bool> reserved);

  const PieceTable& pieces() const { return spec_.pieces; }
  // Or kNoToken.
  Token byte_token(uint8_t byte) const { return byte_tokens_[byte]; }

  // Holds the memory that one thread needs from word to word.
  class Encoder {
   public:
    explicit Encoder(const Bpe& bpe) : bpe_(bpe) {}
    void encode(std::string_view word, std::vector<Token>& out);

   private:
    struct Symbol {
      Token token;
      uint32_t begin, end;     // bytes of the word; equal once merged into the previous symbol
      int32_t previous, next;  // or -1
    };
    struct Candidate {
      float rank;
      int32_t left;
      uint32_t end;  // of the right symbol, which tells whether either has merged since
      Token result;
      bool operator<(const Candidate& other) const {
        return rank != other.rank ? rank > other.rank : left > other.left;
      }
    };

    void split_characters(std::string_view word);
    void propose(std::string_view word, int32_t left);
    void emit(std::string_view word, std::vector<Token>& out) const;

    const Bpe& bpe_;
    std::vector<Symbol> symbols_;
    std::vector<Candidate> heap_;
  };

 private:
  Token find(std::string_view piece) const;
  size_t merge_slot(Token left, Token right) const;
  bool has_byte_tokens(std::string_view bytes) const;

  VocabularySpec spec_;
  std::vector<bool> reserved_;
  std::vector<int32_t> merge_slots_;  // open addressing; an index into the merges, or -1
  std::array<Token, 256> byte_tokens_;
  std::array<Token, 0x180> small_characters_;  // covers the byte-level alphabet
};

}  // namespace lanner
