#include "speculation/ngram_drafter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <unordered_map>

#include "program/noise.h"

namespace lanner {
namespace {

constexpr int kShortestMatch = 2;
constexpr int kLongMatch = 32;  // is followed without looking for a better one
constexpr int kMaxCandidates = 32;
constexpr int kEditTokens = 16;  // a copy usually goes on within so many of where it broke off
constexpr unsigned kMinBuckets = 4096;
// The chance that a match goes on, before the sequence has shown its own: for matches of 2 tokens,
// 3, 4 to 7, 8 to 15, and more.
constexpr std::array kPriors = {0.25F, 0.4F, 0.55F, 0.75F, 0.9F};

size_t class_of(int length) {
  if (length < 4) return length - kShortestMatch;
  return std::min<size_t>(std::bit_width<unsigned>(length) - 1, kPriors.size() - 1);
}

// Where one sequence's end occurred before. It scores its guess at every token, whether or not a
// step checked that guess, so it learns at no cost to a reply that copies nothing.
class Echo {
 public:
  explicit Echo(const Sequence& sequence)
      : newest_(std::max(kMinBuckets, std::bit_ceil<unsigned>(sequence.known()))) {
    while (read() < sequence.prompt_tokens) index(sequence.tokens);
    search(sequence.tokens);
  }

  void catch_up(std::span<const Token> tokens) {
    while (read() < std::ssize(tokens)) {
      if (length_ > 0) {
        const bool hit = tokens[source_] == tokens[read()];
        rates_[class_of(length_)].add(hit);
        if (!hit && length_ >= kEditTokens) broke_off_ = source_;
        length_ = hit ? length_ + 1 : 0;
        ++source_;
      }
      index(tokens);
      if (length_ < kLongMatch) search(tokens);
    }
  }

  float chance(int guesses_before) const {
    if (length_ == 0) return 0;
    const size_t kind = class_of(length_ + guesses_before);
    return rates_[kind].chance(kPriors[kind]);
  }

  // A source that runs into the end repeats.
  void guess(std::span<const Token> tokens, int count, std::vector<Token>& draft) const {
    draft.resize(length_ > 0 ? count : 0);
    for (int i = 0; i < std::ssize(draft); ++i) {
      draft[i] = tokens[source_ + i % (read() - source_)];
    }
  }

 private:
  int read() const { return static_cast<int>(older_.size()); }

  // The newest position that follows the same two tokens as `position` does, or others with their
  // hash.
  int& newest(std::span<const Token> tokens, int position) {
    const uint64_t pair = static_cast<uint64_t>(tokens[position - 2]) << 32 | tokens[position - 1];
    return newest_[mix_bits(pair) & (newest_.size() - 1)];
  }

  void index(std::span<const Token> tokens) {
    const int position = read();
    older_.push_back(position < kShortestMatch ? 0
                                               : std::exchange(newest(tokens, position), position));
  }

  // Takes the longest match; of equal ones, that which resumes a copy, or else the newest.
  void search(std::span<const Token> tokens) {
    const int end = read();
    if (end < kShortestMatch) return;
    int place = newest(tokens, end);
    for (int tried = 0; place > 0 && tried < kMaxCandidates; ++tried, place = older_[place]) {
      const int most = std::min(place, kLongMatch);
      int length = 0;
      while (length < most && tokens[place - 1 - length] == tokens[end - 1 - length]) ++length;
      const bool resumes =
          broke_off_ > 0 && place >= broke_off_ && place < broke_off_ + kEditTokens;
      if (length >= kShortestMatch && length + resumes > length_) {
        length_ = length;
        source_ = place;
      }
    }
  }

  std::vector<int> newest_, older_;  // hash chains, which end at 0
  int source_ = 0, length_ = 0;      // the `length_` tokens before `source_` are the last ones too
  int broke_off_ = 0;
  std::array<HitRate, kPriors.size()> rates_;
};

class NgramDrafter final : public Drafter {
 public:
  void forecast(const Sequence& sequence, std::span<float> chances) override {
    Echo& echo = echoes_.try_emplace(&sequence, sequence).first->second;
    echo.catch_up(sequence.tokens);
    for (int i = 0; i < std::ssize(chances); ++i) chances[i] = echo.chance(i);
  }

  void draft(std::span<const DraftOrder> orders) override {
    for (const auto& [sequence, tokens, is_copied] : orders) {
      echoes_.at(sequence).guess(sequence->tokens, tokens, sequence->draft);
    }
  }

  void forget(const Sequence& sequence) override { echoes_.erase(&sequence); }

 private:
  std::unordered_map<const Sequence*, Echo> echoes_;
};

}  // namespace

std::unique_ptr<Drafter> make_ngram_drafter() { return std::make_unique<NgramDrafter>(); }

}  // namespace lanner
