// BLOOM: as GPT-2, with a norm after the embedding, and ALiBi in place of learned positions.

#include <bit>
#include <cmath>

#include "models/families.h"
#include "models/layers.h"

namespace lanner::models {
namespace {

// A geometric series for the largest power of 2 of the heads; the rest fall between its terms.
Weight alibi_slopes(int heads) {
  const auto series = static_cast<int>(std::bit_floor(static_cast<unsigned>(heads)));
  std::vector<float> slopes(heads);
  for (int h = 0; h < heads; ++h) {
    const double term = h < series ? h + 1 : h - series + 0.5;
    slopes[h] = static_cast<float>(std::exp2(-8 * term / series));
  }
  return owned_weight("alibi_slopes", heads, slopes);
}

Value self_attention(Network& net, Value x, const Layer& layer, WeightId slopes) {
  const float scale = 1 / std::sqrt(static_cast<float>(net.config.size("head_dim")));
  x = net.project(x, layer / "self_attention.query_key_value", int64_t{3} * net.width, Bias::Yes);
  x = attend_packed(net, x, layer, scale, slopes);
  return net.project(x, layer / "self_attention.dense", net.width, Bias::Yes);
}

Value bloom_mlp(Network& net, Value x, const Layer& layer) {
  x = net.project(x, layer / "mlp.dense_h_to_4h", net.config.size("intermediate_size"), Bias::Yes);
  x = net.activate(x, {Activation::Kind::GeluTanh});
  return net.project(x, layer / "mlp.dense_4h_to_h", net.width, Bias::Yes);
}

}  // namespace

Value bloom(Network& net) {
  const WeightId slopes = net.weight(alibi_slopes(net.config.size("num_attention_heads")));
  const bool norm_residual = net.config.flag("apply_residual_connection_post_layernorm");

  Value x = net.layer_norm(net.embed_tokens("word_embeddings"), "word_embeddings_layernorm");
  for (const Layer& layer : net.layers("h")) {
    Value normed = net.layer_norm(x, layer / "input_layernorm");
    x = net.add(norm_residual ? normed : x, self_attention(net, normed, layer, slopes));
    normed = net.layer_norm(x, layer / "post_attention_layernorm");
    x = net.add(norm_residual ? normed : x, bloom_mlp(net, normed, layer));
  }
  return net.logits(net.layer_norm(net.pick_rows(x), "ln_f"));
}

}  // namespace lanner::models
