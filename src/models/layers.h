#pragma once

#include <functional>
#include <optional>
#include <string>

#include "models/network.h"
#include "models/settings.h"

// The blocks that families share. Each takes a normalized input and returns what is added to the
// residual stream. They write ops in the order that the fusion pass looks for.

namespace lanner::models {

struct AttentionSpec {
  // Left out, these follow the config's attention_bias.
  std::optional<Bias> qkv_bias, output_bias;
  bool head_norms = false;     // an RMS norm of each query and key, before rope
  std::optional<float> scale;  // left out, 1 / sqrt(head size)
  float softcap = 0;
  std::optional<WeightId> position_scales;  // [positions, 1]: multiplies each row's queries
  bool rope = true;
  bool causal = true;  // if not, a query sees half of the layer's window each way
  bool sinks = false;
  bool gated = false;  // each head of q_proj has a second half, whose sigmoid scales the output
  std::optional<ChosenBlocks> blocks;
};

// The layer's `self_attn`: grouped heads, rope, and the layer's window.
Value attention(Network& net, Value x, const Layer& layer, const AttentionSpec& spec = {});

// Attends with the thirds of `qkv` as queries, keys and values, with no rope.
Value attend_packed(Network& net, Value qkv, const Layer& layer, float scale,
                    std::optional<WeightId> slopes = std::nullopt);

// down(activation(gate(x)) * up(x)), under `module` or the layer's `mlp`.
Value gated_mlp(Network& net, Value x, const std::string& module, int64_t inner,
                const Activation& activation);
Value gated_mlp(Network& net, Value x, const Layer& layer, int inner, const Activation& activation);

// A stack of such MLPs under `module`, for Builder::experts.
ExpertsSpec expert_stack(Network& net, const std::string& module, int inner,
                         const Activation& activation, Bias bias = Bias::No);

using Block = std::function<Value(Network& net, Value x, const Layer& layer)>;

// The layer shape of Llama and its heirs: x += mixer(norm(x)); x += mlp(norm(x)).
Value pre_norm_stack(Network& net, const Block& mixer, const Block& mlp);
// The same, with one kind of attention as every layer's mixer.
Value pre_norm_decoder(Network& net, const AttentionSpec& spec, const Block& mlp);

// gated_mlp with the config's intermediate_size and hidden_act.
Value dense_mlp(Network& net, Value x, const Layer& layer);

}  // namespace lanner::models
