// Gemma 4's assistant: a narrow Gemma 4 with no keys or values, which reads the model's last
// sliding and full caches. It takes pre_projection([the model's embedding, state]), and
// post_projection gives the next state. Its centroids only narrow the search for the best token,
// and are not used.

#include <array>

#include "base/error.h"
#include "models/drafters/head_network.h"
#include "models/families/gemma.h"

namespace lanner::models {
namespace {

CacheId borrowed_cache(const HeadNetwork& net, const Layer& layer, const Heads& heads) {
  const Program& program = net.program();
  for (auto id = static_cast<CacheId>(program.caches.size()); id-- > 0;) {
    const Cache& cache = program.caches[id];
    if ((program.groups[cache.group].window > 0) != (layer.window > 0)) continue;
    net.expect("a head size", heads.size, cache.key_size);
    return id;
  }
  net.refuse(str("it reads the cache of a {} layer, which the model lacks", layer.type));
}

Value assistant_layer(HeadNetwork& net, Value x, const Layer& layer) {
  const Config& config = net.config;
  const Heads heads = layer.window == 0
                          ? read_heads(config, "global_head_dim", "num_global_key_value_heads")
                          : read_heads(config);
  const Bias bias = net.bias("attention_bias");
  Value y = net.rms_norm(x, layer / "input_layernorm");
  y = net.project(y, layer / "self_attn.q_proj", heads.query_width(), bias);
  y = net.rotate(net.rms_norm(y, layer / "self_attn.q_norm", heads.size), layer, heads.size);
  y = net.attend({.queries = y, .cache = borrowed_cache(net, layer, heads), .scale = 1});
  y = net.project(y, layer / "self_attn.o_proj", net.width, bias);
  x = net.add(x, net.rms_norm(y, layer / "post_attention_layernorm"));

  y = net.rms_norm(x, layer / "pre_feedforward_layernorm");
  y = gated_mlp(net, y, layer, config.size("intermediate_size"), gemma_activation(config));
  y = net.rms_norm(y, layer / "post_feedforward_layernorm");
  return net.add(x, y, net.checkpoint.vector(layer / "layer_scalar", 1).floats()[0]);
}

}  // namespace

Model gemma4_assistant_head(HeadNetwork net) {
  const Config& config = net.config;
  if (!net.model().family.starts_with("gemma4")) {
    net.refuse(str("it assists Gemma 4, and the model is of the family {}", net.model().family));
  }
  const int model_width = net.model_width(), vocabulary = net.model().vocabulary_size;
  net.expect("a hidden size", net.checkpoint.tensor("post_projection.weight").rows, model_width);
  net.expect("a vocabulary", config.size("vocab_size"), vocabulary);
  net.keep(net.final_state(Rows::Picked));

  net.begin_draft();
  const Value token = net.embed_as_model();
  const std::array both = {token, net.recall(std::nullopt, Recall::From::Here, model_width)};
  Value x = net.project_joined(both, "pre_projection", net.width);
  for (int index = 0; index < config.size("num_hidden_layers"); ++index) {
    x = assistant_layer(net, x, net.own_layer(index));
  }
  const char* output = net.checkpoint.has("lm_head.weight") ? "lm_head" : "embed_tokens";
  const HeadNetwork::Ending ending{
      .stream = net.pick_rows(x),
      .norm = net.gain_of("norm", net.width),
      .output = net.projection(output, vocabulary, net.width, Bias::No).weight};
  net.keep(net.project(net.normed(ending), "post_projection", model_width));
  for (const char* unused : {"masked_emb", "embed_tokens."}) net.checkpoint.ignore(unused);
  return std::move(net).finish_head({.name = "assistant", .steps = DraftHead::Steps::InPlace},
                                    ending);
}

}  // namespace lanner::models
