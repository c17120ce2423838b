#include "text/tokenizer/piece_table.h"

#include <bit>
#include <functional>

#include "base/error.h"

namespace lanner {
namespace {

constexpr uint32_t kEmptySlot = UINT32_MAX;
constexpr uint32_t kTokenBits = kMaxTokens - 1;

uint64_t hash_of(std::string_view piece) { return std::hash<std::string_view>{}(piece); }
// The top bit stays clear, which tells every used slot from an empty one.
uint32_t tag_of(uint64_t hash) { return static_cast<uint32_t>(hash >> 33) & ~kTokenBits; }

}  // namespace

Token token_id(int64_t id) {
  if (id < 0 || id >= kMaxTokens) fail("token id {} is not between 0 and {}", id, kMaxTokens - 1);
  return static_cast<Token>(id);
}

void TokenStrings::set(Token id, std::string_view text) {
  if (text_.size() + text.size() > UINT32_MAX) fail("the vocabulary has more than 4 GiB of text");
  if (id >= size()) places_.resize(id + 1);
  places_[id] = {static_cast<uint32_t>(text_.size()), static_cast<uint32_t>(text.size())};
  text_ += text;
}

PieceTable::PieceTable(TokenStrings pieces)
    : pieces_(std::move(pieces)), slots_(std::bit_ceil(size() * size_t{2} + 1), kEmptySlot) {
  for (Token token = 0; token < size(); ++token) {
    if (pieces_[token].empty()) continue;
    const uint64_t hash = hash_of(pieces_[token]);
    slots_[probe(pieces_[token], hash)] = tag_of(hash) | token;
  }
}

size_t PieceTable::probe(std::string_view piece, uint64_t hash) const {
  for (size_t at = hash;; ++at) {
    at &= slots_.size() - 1;
    const uint32_t slot = slots_[at];
    if (slot == kEmptySlot) return at;
    if ((slot & ~kTokenBits) == tag_of(hash) && pieces_[slot & kTokenBits] == piece) return at;
  }
}

Token PieceTable::token_in(size_t slot) const {
  return slots_[slot] == kEmptySlot ? kNoToken : static_cast<Token>(slots_[slot] & kTokenBits);
}

Token PieceTable::find(std::string_view piece) const {
  return token_in(probe(piece, hash_of(piece)));
}

std::vector<Token> PieceTable::find_all(std::span<const std::string_view> pieces) const {
  std::vector<uint64_t> hashes(pieces.size());
  for (size_t i = 0; i < pieces.size(); ++i) {
    hashes[i] = hash_of(pieces[i]);
    __builtin_prefetch(&slots_[hashes[i] & (slots_.size() - 1)]);
  }
  for (const uint64_t hash : hashes) {
    const Token likely = token_in(hash & (slots_.size() - 1));
    if (likely != kNoToken) __builtin_prefetch(pieces_[likely].data());
  }
  std::vector<Token> tokens(pieces.size());
  for (size_t i = 0; i < pieces.size(); ++i) tokens[i] = token_in(probe(pieces[i], hashes[i]));
  return tokens;
}

}  // namespace lanner
