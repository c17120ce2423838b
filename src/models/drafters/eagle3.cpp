// EAGLE-3. The model's state is `fc` of the residual stream at three depths. One Llama layer, whose
// Q, K and V read [input_layernorm(embed(token)), hidden_norm(state before)], gives the next state.

#include <array>
#include <cmath>

#include "base/error.h"
#include "models/drafters/head_network.h"

namespace lanner::models {
namespace {

Value eagle3_states(HeadNetwork& net) {
  const Config& config = net.config;
  net.expect("a hidden size", config.size("target_hidden_size", net.width), net.model_width());
  std::vector<int64_t> layers = config.integers("eagle_aux_hidden_state_layer_ids");
  if (layers.empty()) layers = {2, net.model_layers() / 2, net.model_layers() - 3};
  std::vector<Value> streams;
  for (const int64_t layer : layers) streams.push_back(net.entering(layer));
  if (config.flag("norm_before_fc")) {
    streams = {net.rms_norm(net.side_by_side(streams), "input_norm")};
  } else if (config.flag("fc_norm")) {
    for (int i = 0; Value& stream : streams) stream = net.rms_norm(stream, str("fc_norm.{}", i++));
  }
  return net.project_joined(streams, "fc", net.width);
}

Value eagle3_embedding(HeadNetwork& net) {
  if (net.checkpoint.has("embed_tokens.weight")) return net.embed_tokens("embed_tokens");
  net.expect("a hidden size", net.width, net.model_width());
  return net.embed_as_model();
}

Value eagle3_layer(HeadNetwork& net, Value state) {
  const Layer layer = net.own_layer(0);
  const Heads heads = read_heads(net.config);
  const Bias bias = net.bias("attention_bias");
  const Value token = net.rms_norm(eagle3_embedding(net), layer / "input_layernorm");
  const std::array both = {token, net.rms_norm(state, layer / "hidden_norm")};
  Value q = net.project_joined(both, layer / "self_attn.q_proj", heads.query_width(), bias);
  Value k = net.project_joined(both, layer / "self_attn.k_proj", heads.key_width(), bias);
  const Value v = net.project_joined(both, layer / "self_attn.v_proj", heads.key_width(), bias);
  q = net.rotate(q, layer, heads.size);
  k = net.rotate(k, layer, heads.size);
  Value x = net.attend({.queries = q,
                        .cache = net.write_cache(k, v, heads.keys, layer.window),
                        .scale = 1 / std::sqrt(static_cast<float>(heads.size))});
  x = net.project(x, layer / "self_attn.o_proj", net.width, bias);
  x = net.add(net.config.flag("norm_before_residual") ? both[1] : state, x);
  return net.add(x, dense_mlp(net, net.rms_norm(x, layer / "post_attention_layernorm"), layer));
}

// Row i of the head's output scores token i + d2t[i], or in a GGUF token d2t[i].
std::vector<int> eagle3_tokens(HeadNetwork& net) {
  if (!net.checkpoint.has("d2t")) return {};
  const bool is_absolute = net.config.flag("d2t_is_absolute");
  std::vector<int> tokens;
  for (const float entry : net.checkpoint.tensor("d2t").floats()) {
    const double token = entry + (is_absolute ? 0 : static_cast<double>(tokens.size()));
    if (!(token >= 0 && token < net.model().vocabulary_size)) {
      net.refuse(str("it guesses the token {}, which the model lacks", token));
    }
    tokens.push_back(static_cast<int>(token));
  }
  return tokens;
}

}  // namespace

Model eagle3_head(HeadNetwork net) {
  const Config& config = net.config;
  if (config.size("num_hidden_layers") != 1) config.reject("num_hidden_layers", "must be 1");
  const int vocabulary = net.model().vocabulary_size;
  net.expect("a vocabulary", config.size("vocab_size"), vocabulary);

  const Value stream = net.pick_rows(
      net.chain(eagle3_states(net), [&](Value state) { return eagle3_layer(net, state); }));
  HeadNetwork::Ending ending{.stream = stream,
                             .norm = net.gain_of("norm", net.width),
                             .output = net.model_output(),
                             .tokens = eagle3_tokens(net)};
  net.keep(config.flag("norm_output") ? net.normed(ending) : stream);
  if (!ending.tokens.empty() || net.checkpoint.has("lm_head.weight")) {
    const int64_t rows = ending.tokens.empty() ? vocabulary : std::ssize(ending.tokens);
    ending.output = net.projection("lm_head", rows, net.width, Bias::No).weight;
  }
  return std::move(net).finish_head({.name = "EAGLE-3"}, ending);
}

}  // namespace lanner::models
