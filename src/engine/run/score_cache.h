#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "engine/run/job.h"
#include "engine/stream.h"

namespace lanner {

// The logprobs of recently scored prompts. Pages hold no logits, so without these every row of a
// scored prompt would have to run again. With them, the choices of a benchmark's question compute
// their shared context once. It belongs to the loop's thread.
class ScoreCache {
 public:
  // For a generation that was just given to the scheduler. It ignores one that it cannot serve.
  void follow(Generation& generation);
  void forget(Generation& generation) { cursors_.erase(&generation); }
  void forget_all() { cursors_.clear(); }

  // Takes each score that the model computes, in order.
  void record(Generation& generation, const ScoredToken& token);
  // Gives the prompts that have not yet started the scores that are known, so that they skip those
  // rows. It is cheap unless something has changed.
  void recall();

 private:
  using Key = std::array<uint8_t, 32>;
  using Block = std::vector<ScoredToken>;

  // Where a prompt is in its chain of blocks.
  struct Cursor {
    Key key{};  // of the block that it is in: a digest of the scope and all tokens to the block's
                // end
    int blocks = 0;
    Block scores;  // that it has of this block
  };

  static bool enter_block(Cursor& cursor, const std::vector<Token>& prompt);
  const Block* find(const Key& key);
  void keep(const Key& key, Block block);

  std::map<Generation*, Cursor> cursors_;
  // When the newer half is full, the older is dropped. A block that is used moves to the newer.
  std::map<Key, Block> newer_, older_;
  int64_t newer_bytes_ = 0;
  bool changed_ = false;
};

}  // namespace lanner
