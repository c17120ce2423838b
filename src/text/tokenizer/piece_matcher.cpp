#include "text/tokenizer/piece_matcher.h"

#include <algorithm>

#include "base/error.h"
#include "text/tokenizer/spelling.h"
#include "text/tokenizer/utf8.h"

namespace lanner {
namespace {

// The work at each character grows with the square of this. Real pieces have up to 16 characters.
constexpr size_t kMaxPieceBytes = 256;
constexpr double kUnknownPenalty = 10;  // SentencePiece's

bool starts_character(char byte) { return (byte & 0xC0) != 0x80; }

}  // namespace

PieceMatcher::PieceMatcher(VocabularySpec spec, std::vector<bool> reserved)
    : spec_(std::move(spec)), reserved_(std::move(reserved)) {
  if (spec_.unknown == kNoToken) fail("the vocabulary lacks its token for unknown text");
  for (Token token = 0; token < spec_.pieces.size(); ++token) {
    const std::string_view piece = spec_.pieces[token];
    if (piece.empty() || reserved_[token]) continue;
    if (piece.size() > kMaxPieceBytes) {
      fail("token {} has {} bytes; the limit is {}", token, piece.size(), kMaxPieceBytes);
    }
    size_t& longest = longest_[static_cast<uint8_t>(piece[0])];
    longest = std::max(longest, piece.size());
  }
  if (!spec_.scores.empty()) unknown_score_ = std::ranges::min(spec_.scores) - kUnknownPenalty;
}

Token PieceMatcher::byte_token(uint8_t byte) const {
  return spec_.byte_fallback ? spec_.pieces.find(byte_piece(byte)) : kNoToken;
}

Token PieceMatcher::find(std::string_view piece) const {
  const Token token = spec_.pieces.find(piece);
  return token == kNoToken || reserved_[token] ? kNoToken : token;
}

void PieceMatcher::Encoder::encode(std::string_view word, std::vector<Token>& out) {
  if (matcher_.spec_.kind == VocabularySpec::Kind::kWordPiece)
    return take_longest_pieces(word, out);
  find_likeliest_paths(word);
  emit_path(word, out);
}

// WordPiece. If some part matches no piece, the whole word is unknown.
void PieceMatcher::Encoder::take_longest_pieces(std::string_view word, std::vector<Token>& out) {
  const size_t earlier = out.size();
  bool known = std::ranges::count_if(word, starts_character) <= matcher_.spec_.max_word_characters;
  for (std::string_view mark; known && !word.empty(); mark = kContinuation) {
    piece_.assign(mark).append(word.substr(0, kMaxPieceBytes));
    known = false;
    for (size_t end = matcher_.longest_from(piece_); !known && end > mark.size(); --end) {
      const Token token = matcher_.find(std::string_view(piece_).substr(0, end));
      if (token == kNoToken) continue;
      out.push_back(token);
      word.remove_prefix(end - mark.size());
      known = true;
    }
  }
  if (known) return;
  out.resize(earlier);
  out.push_back(matcher_.spec_.unknown);
}

// Unigram, by Viterbi's algorithm. Of paths with one score, that with the longer last piece wins.
void PieceMatcher::Encoder::find_likeliest_paths(std::string_view word) {
  paths_.assign(word.size() + 1, {});
  for (size_t at = 0; at < word.size();) {
    const auto offer = [&](size_t bytes, Token token, double score) {
      Path& path = paths_[at + bytes];
      score += paths_[at].score;
      if (path.bytes == 0 || score > path.score) path = {score, static_cast<int>(bytes), token};
    };
    const std::string_view rest = word.substr(at);
    const size_t first_bytes = first_char(rest).bytes;
    const size_t most = std::max(first_bytes, matcher_.longest_from(rest));
    for (size_t bytes = first_bytes; bytes <= most; ++bytes) {
      if (bytes > first_bytes && bytes < rest.size() && !starts_character(rest[bytes])) continue;
      const Token token = matcher_.find(rest.substr(0, bytes));
      if (token != kNoToken) offer(bytes, token, matcher_.spec_.scores[token]);
      if (token == kNoToken && bytes == first_bytes) offer(bytes, token, matcher_.unknown_score_);
    }
    at += first_bytes;
  }
}

// Backwards, from the word's end. A run of unknown characters is one token, or else its bytes.
void PieceMatcher::Encoder::emit_path(std::string_view word, std::vector<Token>& out) const {
  const auto earlier = std::ssize(out);
  const auto byte_token = [&](char byte) { return matcher_.byte_token(byte); };
  for (size_t begin = word.size(); begin > 0;) {
    const size_t end = begin;
    if (const Path& path = paths_[end]; path.token != kNoToken) {
      out.push_back(path.token);
      begin -= path.bytes;
      continue;
    }
    while (begin > 0 && paths_[begin].token == kNoToken) begin -= paths_[begin].bytes;
    const std::string_view run = word.substr(begin, end - begin);
    if (std::ranges::find(run, kNoToken, byte_token) != run.end()) {
      out.push_back(matcher_.spec_.unknown);
    } else {
      std::transform(run.rbegin(), run.rend(), std::back_inserter(out), byte_token);
    }
  }
  std::reverse(out.begin() + earlier, out.end());
}

}  // namespace lanner
