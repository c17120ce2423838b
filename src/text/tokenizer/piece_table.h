#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"

namespace lanner {

inline constexpr Token kNoToken = -1;
inline constexpr int64_t kMaxTokens = 1 << 22;

// Throws unless a number from a file is in [0, kMaxTokens).
Token token_id(int64_t id);

// A string for each token id, all in one buffer.
class TokenStrings {
 public:
  void set(Token id, std::string_view text);
  int32_t size() const { return static_cast<int32_t>(places_.size()); }
  bool contains(int64_t id) const { return id >= 0 && id < size(); }
  std::string_view operator[](Token token) const {
    return {text_.data() + places_[token].offset, places_[token].bytes};
  }

 private:
  struct Place {
    uint32_t offset = 0, bytes = 0;
  };
  std::string text_;
  std::vector<Place> places_;
};

// The tokens as their file spells them, such as "Ġthe" or "▁the", and the way back to their ids.
class PieceTable {
 public:
  PieceTable() : PieceTable(TokenStrings{}) {}
  explicit PieceTable(TokenStrings pieces);

  int32_t size() const { return pieces_.size(); }
  std::string_view operator[](Token token) const { return pieces_[token]; }
  // Or kNoToken. Of equal pieces, the last.
  Token find(std::string_view piece) const;
  // Faster than one at a time, since the cache misses overlap.
  std::vector<Token> find_all(std::span<const std::string_view> pieces) const;

 private:
  size_t probe(std::string_view piece, uint64_t hash) const;
  Token token_in(size_t slot) const;

  TokenStrings pieces_;
  // Open addressing. A slot holds a token below some bits of its hash, which spare most probes a
  // look at the text.
  std::vector<uint32_t> slots_;
};

}  // namespace lanner
