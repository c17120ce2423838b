// Gemma 2 and 3: a norm before and after each block, and windows on most layers.

#include "models/families/gemma.h"

#include <cmath>

#include "models/families.h"

namespace lanner::models {
namespace {

Value sandwich_decoder(Network& net, AttentionSpec spec) {
  const Config& config = net.config;
  if (config.flag("use_bidirectional_attention")) {
    config.reject("use_bidirectional_attention", "is set: not a text generator");
  }
  spec.scale = 1 / std::sqrt(positive(config, "query_pre_attn_scalar"));

  Value x = gemma_embedding(net);
  for (const Layer& layer : net.layers()) {
    Value y = attention(net, net.rms_norm(x, layer / "input_layernorm"), layer, spec);
    x = net.add(x, net.rms_norm(y, layer / "post_attention_layernorm"));
    y = net.rms_norm(x, layer / "pre_feedforward_layernorm");
    y = gated_mlp(net, y, layer, config.size("intermediate_size"), gemma_activation(config));
    x = net.add(x, net.rms_norm(y, layer / "post_feedforward_layernorm"));
  }
  return gemma_logits(net, x);
}

}  // namespace

Value gemma_embedding(Network& net) {
  return net.embed_tokens("embed_tokens", std::sqrt(static_cast<float>(net.width)));
}

Activation gemma_activation(const Config& config) {
  return activation(config, "hidden_activation", "gelu_pytorch_tanh");
}

Value gemma_logits(Network& net, Value x) {
  const Value logits = net.logits(net.rms_norm(net.pick_rows(x), "norm"));
  const float cap = positive(net.config, "final_logit_softcapping", 0);
  if (cap == 0 || net.config.has("retrieval")) return logits;
  return net.activate(logits, {Activation::Kind::Softcap, cap});
}

Value gemma2(Network& net) {
  return sandwich_decoder(net, {.softcap = positive(net.config, "attn_logit_softcapping", 0)});
}

Value gemma3(Network& net) {
  if (net.config.has("attn_logit_softcapping")) {
    net.config.reject("attn_logit_softcapping", "is set, but Gemma 3 caps no attention scores");
  }
  return sandwich_decoder(net, {.head_norms = true});
}

}  // namespace lanner::models
