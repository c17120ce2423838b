#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "models/drafters/drafters.h"
#include "models/layers.h"

namespace lanner::models {

// Adds a draft head, from its own checkpoint, to a model's program. A head has two parts:
//
//   upkeep   ends the model's pass, and stores what the head needs of each row that the model ran
//   draft    a pass of its own, which guesses
//
// So the head's cache has just the tokens that the model's has, in the same pages.
class HeadNetwork : public Network {
 public:
  HeadNetwork(Model model, const Checkpoint& head, const HeadOptions& options);

  const Model& model() const { return model_; }  // without its program
  int model_layers() const { return program_.layers; }
  int model_width() const { return static_cast<int>((*this)[embedding_.table].cols); }
  const Program& program() const { return program_; }

  // Both throw that the head was made for another model.
  void expect(std::string_view what, int64_t of_head, int64_t of_model) const;
  [[noreturn]] void refuse(const std::string& why) const;

  // The model's residual stream as it enters a layer, on every row.
  Value entering(int64_t layer);
  // The same after the last layer, with all its streams if it has several.
  Value last_residual();
  // What the model's output head reads.
  Value final_state(Rows rows);
  // From the model's table, with the model's scale unless one is given.
  Value embed_as_model(std::optional<float> scale = std::nullopt);
  WeightId model_output() const { return output_; }

  Layer own_layer(int index) const;
  // A module that reads `parts` side by side.
  Value project_joined(std::span<const Value> parts, const std::string& module, int64_t outputs,
                       Bias bias = Bias::No);
  // That module's matrix, cut into one for each part.
  std::vector<WeightId> matrix_parts(std::span<const Value> parts, const std::string& module,
                                     int64_t outputs);
  // Values of one width, on every row, as one.
  Value side_by_side(std::span<const Value> parts);
  // The same floats in every row.
  Value constant(Weight row) { return embed_types(weight(std::move(row))); }
  // Stores into a cache that write_cache() made.
  void rewrite_cache(CacheId cache, Value keys, Value values) {
    program_.ops.emplace_back(KvWrite{cache, keys, values});
  }

  // The ops from here on are the draft pass.
  void begin_draft() { draft_start_ = program_.ops.size(); }

  // Both parts of a head whose row joins a token to the state of the position before. `step` maps
  // that state to the residual stream after the head's layer, which this returns. The upkeep gives
  // it the model's `states`, and runs only as far as the cache. The caller keeps the next state.
  Value chain(Value states, const std::function<Value(Value)>& step);

  struct Ending {
    Value stream;  // of picked rows; any norm comes next
    std::optional<NormSpec> norm;
    WeightId output;
    std::vector<int> tokens;         // that the output's rows score; empty for the whole vocabulary
    float scale = 1, softcap = 0;    // of the logits
    std::optional<Value> selection;  // see DraftHead::Selector
  };
  Value normed(const Ending& ending) {
    return ending.norm ? norm(ending.stream, *ending.norm) : ending.stream;
  }
  NormSpec gain_of(const std::string& module, int size);
  Model finish_head(DraftHead head, const Ending& ending) &&;

 private:
  using Renaming = std::map<BufferId, Value>;
  static Value renamed(Value value, const Renaming& names);

  size_t writer_of(Value value) const;
  void find_model_ends();
  Op with_new_buffer(Op op, Rows rows, Renaming& names);
  Value on_every_row(Value value);
  Renaming repeat(size_t first, size_t end);
  void mark_ops(size_t first, size_t end, int pass);
  void score(const Ending& ending, size_t first_op);

  Model model_;
  bool keeps_bits_;
  Embed embedding_;
  WeightId output_ = 0;
  size_t final_norm_ = 0, model_end_ = 0, draft_start_ = 0;  // indices of ops
  std::optional<Renaming> every_row_;                        // of the model's picked buffers
};

// The kinds of head. Each takes a config of the family that its layers are like.
Model mtp_head(HeadNetwork net);
Model eagle3_head(HeadNetwork net);
Model dflash_head(HeadNetwork net);
Model gemma4_assistant_head(HeadNetwork net);

}  // namespace lanner::models
