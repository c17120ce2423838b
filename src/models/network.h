#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "models/vision/image_input.h"
#include "program/builder/builder.h"

namespace lanner::models {

struct Layer {
  int index;
  std::string prefix;  // of its tensors' names
  std::string type;    // its entry in layer_types
  int window;          // 0 for full attention
  bool is_last;

  std::string operator/(const std::string& name) const { return prefix + name; }
};

enum class Bias : uint8_t { No, Yes };

// A Builder whose weights come from a checkpoint by name, each checked for its shape. Where a name
// is a module's, such as "norm", its tensors are that name's ".weight" and ".bias".
class Network : public Builder {
 public:
  // A `context` of 0 is the model's own. The ops are added to `earlier`, if it is given.
  Network(const Checkpoint& checkpoint, int context, std::optional<Program> earlier = std::nullopt);

  const Checkpoint& checkpoint;
  const Config& config;
  const int width;                   // of the residual stream
  const int context;                 // the most tokens that a sequence will have
  std::optional<ImageInput> images;  // if the model has a tower

  // Calls `write` to add the ops of each layer in turn. `list` is the name before a layer's number.
  void for_each_layer(std::string_view list, const std::function<void(const Layer&)>& write);
  // As a flag of the config says.
  Bias bias(std::string_view key) const { return config.flag(key) ? Bias::Yes : Bias::No; }

  WeightId vector(const std::string& tensor, int64_t size);
  // `stack` matrices, one for each expert.
  Projection projection(const std::string& module, int64_t outputs, int64_t inputs, Bias bias,
                        int64_t stack = 1);

  // An image's rows take the place of their tokens', without the scale.
  Value embed_tokens(const std::string& module, float scale = 1);
  // What a tower has for the image's rows after this layer, if anything.
  Value add_image_features(Value x, const Layer& layer);
  Value project(Value x, const std::string& module, int64_t outputs, Bias bias = Bias::No);
  // With no gain.
  NormSpec rms_spec() const;
  // `group` is the size of a head, or 0 for the whole row.
  Value rms_norm(Value x, const std::string& module, int group = 0);
  Value layer_norm(Value x, const std::string& module);
  // Rope, as the config has it for this type of layer.
  RopeSpec rope_spec(const Layer& layer, int head_size);
  Value rotate(Value x, const Layer& layer, int head_size);
  // The head, or the table of embed_tokens() if the two are tied. An embedder has no head, and
  // keeps `x`; a decoder that reranks has only its score.
  Value logits(Value x);

 private:
  Value judgement(Value x);

  std::optional<WeightId> token_table_;
  std::map<std::pair<std::string, int>, RopeSpec> ropes_;  // by layer type and head size
};

}  // namespace lanner::models
