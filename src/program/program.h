#pragma once

#include <optional>
#include <string>
#include <vector>

#include "program/ops.h"
#include "quant/weight.h"

namespace lanner {

// Which of a step's rows a buffer has: every token, or only those that want output.
enum class Rows : uint8_t { All, Picked };

struct Buffer {
  int width;
  Rows rows = Rows::All;
  // How many of the builder's marks came before it: 0 in the embeddings, 1 to Program::layers in
  // the layers, and one more in the head. Passes that add buffers leave it 0.
  int layer = 0;
  int pass = 0;          // see Program::draft_logits; passes that add buffers leave it 0
  bool in_head = false;  // it is a draft head's, whose ops follow all of the model's
};

// One layer's keys and values.
struct Cache {
  int heads;
  int key_size, value_size;
  int group;               // index into Program::groups
  bool is_latent = false;  // its values are scored too; see Attend::value_queries
  // Above 1, it is ChooseBlocks': a float32 key for each block of so many tokens, and no values.
  int block_tokens = 1;
};

// Caches with the same window share a page table: a page holds the same tokens in each of them.
struct CacheGroup {
  int window = 0;  // 0 keeps every token
};

// What a recurrent op carries from one row of a sequence to the next, in a layout that is the
// backend's. A state slot holds one of each of the program's states.
struct State {
  int64_t floats;
};

struct NamedValue {
  std::string name;
  Value value;
};

// A model, described once for every backend: ops that run in order.
struct Program {
  std::vector<Op> ops;
  std::vector<Buffer> buffers;
  std::vector<Weight> weights;  // a tied embedding and head share one
  std::vector<Cache> caches;
  std::vector<CacheGroup> groups;
  std::vector<State> states;
  int layers = 0;  // see Buffer::layer

  // Floats that cross from and to the host, for a program that is not a whole model. Inputs are
  // whole buffers with Rows::All.
  std::vector<NamedValue> inputs, outputs;
  // What is sampled from: a whole buffer of picked rows, as wide as the vocabulary.
  std::optional<Value> logits;

  // A step runs one pass, which is a stretch of the ops. Pass 0 is the model's, and any others are
  // a draft head's, with these logits. Passes share weights, caches and kept rows, but no values.
  std::vector<Value> draft_logits;
  int kept_width = 0;  // of what Keep stores

  int passes() const { return 1 + static_cast<int>(draft_logits.size()); }
  std::optional<Value> logits_of(int pass) const {
    return pass == 0 ? logits : draft_logits[pass - 1];
  }
};

inline Value add_buffer(Program& program, int width, Rows rows) {
  program.buffers.push_back({width, rows});
  return {.buffer = static_cast<BufferId>(program.buffers.size() - 1), .width = width};
}

// The width of the logits, or 0 for a program that samples nothing.
inline int vocabulary_of(const Program& program) {
  return program.logits ? program.logits->width : 0;
}

}  // namespace lanner
