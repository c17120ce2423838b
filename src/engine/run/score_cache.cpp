#include "engine/run/score_cache.h"

#include <openssl/sha.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.h"

namespace lanner {
namespace {

// Block b has the scores of the tokens from 16b + 1 to 16b + 16, which rows 16b to 16b + 15 give.
constexpr int kScoresInBlock = 16;
constexpr int64_t kScoreCacheHalfBytes = 16 << 20;

}  // namespace

void ScoreCache::follow(Generation& generation) {
  const SequenceSpec& spec = generation.sequence->spec;
  // An image's tokens do not say which image it is.
  if (spec.prompt_top_logprobs < 0 || spec.prompt_logits || !spec.spans.empty()) return;
  Cursor cursor;
  std::memcpy(cursor.key.data(), spec.scope.data(), cursor.key.size());
  cursor.key[0] ^= spec.prompt_top_logprobs;  // a block holds only so many alternatives
  if (!enter_block(cursor, generation.job->prompt)) return;
  cursors_.emplace(&generation, std::move(cursor));
  changed_ = true;
}

// Chains the key on to block `cursor.blocks`. False if the prompt does not fill that.
bool ScoreCache::enter_block(Cursor& cursor, const std::vector<Token>& prompt) {
  const size_t first = static_cast<size_t>(cursor.blocks) * kScoresInBlock;
  if (first + kScoresInBlock >= prompt.size()) return false;
  std::array<uint8_t, sizeof(Key) + (kScoresInBlock + 1) * sizeof(Token)> chained;
  std::ranges::copy(cursor.key, chained.begin());
  std::memcpy(&chained[sizeof(Key)], &prompt[first], chained.size() - sizeof(Key));
  if (!SHA256(chained.data(), chained.size(), cursor.key.data())) {
    fail("cannot compute a SHA-256 digest");
  }
  return true;
}

void ScoreCache::record(Generation& generation, const ScoredToken& token) {
  const auto found = cursors_.find(&generation);
  if (found == cursors_.end()) return;
  Cursor& cursor = found->second;
  cursor.scores.push_back(token);
  if (cursor.scores.size() < kScoresInBlock) return;
  keep(cursor.key, std::exchange(cursor.scores, {}));
  changed_ = true;
  ++cursor.blocks;
  if (!enter_block(cursor, generation.job->prompt)) cursors_.erase(found);
}

void ScoreCache::recall() {
  if (!std::exchange(changed_, false)) return;
  for (auto at = cursors_.begin(); at != cursors_.end();) {
    auto& [generation, cursor] = *at;
    bool has_block = true;
    while (has_block && generation->sequence->cached_tokens < 0) {
      const Block* block = find(cursor.key);
      if (!block) break;
      for (const ScoredToken& token : *block) generation->add_scored(token);
      generation->sequence->scored = ++cursor.blocks * kScoresInBlock;
      has_block = enter_block(cursor, generation->job->prompt);
    }
    at = has_block ? std::next(at) : cursors_.erase(at);
  }
}

const ScoreCache::Block* ScoreCache::find(const Key& key) {
  if (auto old = older_.extract(key)) keep(key, std::move(old.mapped()));
  const auto found = newer_.find(key);
  return found == newer_.end() ? nullptr : &found->second;
}

void ScoreCache::keep(const Key& key, Block block) {
  if (newer_bytes_ >= kScoreCacheHalfBytes) {
    older_ = std::exchange(newer_, {});
    newer_bytes_ = 0;
  }
  const size_t score_bytes = sizeof(ScoredToken) + block[0].top.size() * sizeof(TokenLogprob);
  if (newer_.emplace(key, std::move(block)).second) newer_bytes_ += kScoresInBlock * score_bytes;
}

}  // namespace lanner
