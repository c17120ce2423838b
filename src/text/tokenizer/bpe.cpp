#include "text/tokenizer/bpe.h"

#include <algorithm>
#include <bit>
#include <string>

#include "base/error.h"
#include "text/tokenizer/spelling.h"
#include "text/tokenizer/utf8.h"

namespace lanner {

Bpe::Bpe(VocabularySpec spec, std::vector<bool> reserved)
    : spec_(std::move(spec)),
      reserved_(std::move(reserved)),
      merge_slots_(std::bit_ceil(spec_.merges.size() * 3 / 2 + 1), -1) {
  for (int32_t rank = 0; const Merge& merge : spec_.merges) {
    if (!reserved_[merge.result]) merge_slots_[merge_slot(merge.left, merge.right)] = rank;
    ++rank;
  }
  for (size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
    byte_tokens_[byte] = spec_.byte_fallback ? spec_.pieces.find(byte_piece(byte)) : kNoToken;
  }
  for (char32_t code = 0; code < small_characters_.size(); ++code) {
    std::string piece;
    append_utf8(code, piece);
    small_characters_[code] = find(piece);
  }
}

Token Bpe::find(std::string_view piece) const {
  const Token token = spec_.pieces.find(piece);
  return token == kNoToken || reserved_[token] ? kNoToken : token;
}

size_t Bpe::merge_slot(Token left, Token right) const {
  for (size_t at = (left * uint64_t{kMaxTokens} + right) * 0x9e3779b97f4a7c15 >> 36;; ++at) {
    at &= merge_slots_.size() - 1;
    const int32_t rank = merge_slots_[at];
    if (rank < 0 || (spec_.merges[rank].left == left && spec_.merges[rank].right == right))
      return at;
  }
}

bool Bpe::has_byte_tokens(std::string_view bytes) const {
  return std::ranges::all_of(bytes, [&](uint8_t byte) { return byte_tokens_[byte] != kNoToken; });
}

void Bpe::Encoder::encode(std::string_view word, std::vector<Token>& out) {
  if (const Token whole = bpe_.spec_.ignore_merges ? bpe_.find(word) : kNoToken;
      whole != kNoToken) {
    return out.push_back(whole);
  }
  if (word.size() > INT32_MAX) fail<InvalidRequest>("a word of over 2 GiB cannot be tokenized");
  split_characters(word);
  for (int32_t left = 0; left < std::ssize(symbols_); ++left) propose(word, left);
  while (!heap_.empty()) {
    std::pop_heap(heap_.begin(), heap_.end());
    const Candidate best = heap_.back();
    heap_.pop_back();
    Symbol& left = symbols_[best.left];
    if (left.begin == left.end || left.next < 0 || symbols_[left.next].end != best.end) continue;
    Symbol& right = symbols_[left.next];
    left = {best.result, left.begin, right.end, left.previous, right.next};
    right.begin = right.end;
    if (left.next >= 0) symbols_[left.next].previous = best.left;
    if (left.previous >= 0) propose(word, left.previous);
    propose(word, best.left);
  }
  emit(word, out);
}

void Bpe::Encoder::split_characters(std::string_view word) {
  symbols_.clear();
  for (uint32_t at = 0; at < word.size();) {
    const Utf8Char next = first_char(word.substr(at));
    const std::string_view text = word.substr(at, next.bytes);
    const Token token = next.code < bpe_.small_characters_.size()
                            ? bpe_.small_characters_[next.code]
                            : bpe_.find(text);
    if (token != kNoToken || bpe_.spec_.unknown != kNoToken || bpe_.has_byte_tokens(text)) {
      const auto index = static_cast<int32_t>(symbols_.size());
      symbols_.push_back({token, at, at + next.bytes, index - 1, index + 1});
    }
    at += next.bytes;
  }
  if (!symbols_.empty()) symbols_.back().next = -1;
}

void Bpe::Encoder::propose(std::string_view word, int32_t left) {
  const Symbol& first = symbols_[left];
  if (first.next < 0) return;
  const Symbol& second = symbols_[first.next];
  if (bpe_.spec_.scores.empty()) {
    const int32_t rank = bpe_.merge_slots_[bpe_.merge_slot(first.token, second.token)];
    if (rank < 0) return;
    heap_.push_back({static_cast<float>(rank), left, second.end, bpe_.spec_.merges[rank].result});
  } else {
    const Token result = bpe_.find(word.substr(first.begin, second.end - first.begin));
    if (result == kNoToken) return;
    heap_.push_back({static_cast<float>(-bpe_.spec_.scores[result]), left, second.end, result});
  }
  std::push_heap(heap_.begin(), heap_.end());
}

void Bpe::Encoder::emit(std::string_view word, std::vector<Token>& out) const {
  bool after_unknown = false;
  for (const Symbol& symbol : symbols_) {
    const std::string_view text = word.substr(symbol.begin, symbol.end - symbol.begin);
    if (text.empty()) continue;
    const bool unknown = symbol.token == kNoToken && !bpe_.has_byte_tokens(text);
    if (symbol.token != kNoToken) {
      out.push_back(symbol.token);
    } else if (!unknown) {
      for (const char byte : text) out.push_back(bpe_.byte_token(byte));
    } else if (!after_unknown || !bpe_.spec_.fuse_unknown) {
      out.push_back(bpe_.spec_.unknown);
    }
    after_unknown = unknown;
  }
}

}  // namespace lanner
