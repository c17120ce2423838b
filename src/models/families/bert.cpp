// BERT, RoBERTa and XLM-RoBERTa: encoders in which each token sees the whole input, with learned
// positions and token types, and a layer norm after each addition.

#include <cmath>

#include "base/error.h"
#include "models/families.h"
#include "models/layers.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

// RoBERTa numbers its positions from past the padding token's id.
Weight position_table(const Network& net) {
  const int rows = net.config.size("max_position_embeddings");
  const Weight table =
      net.checkpoint.matrix("embeddings.position_embeddings.weight", rows, net.width);
  if (net.config.string("model_type") == "bert") return table;
  const int first = net.config.size("pad_token_id", 1) + 1;
  if (first >= rows) net.config.reject("pad_token_id", "leaves the model no positions");
  return slice_rows(table, first, rows - first);
}

Value embeddings(Network& net) {
  const Weight types = net.checkpoint.matrix("embeddings.token_type_embeddings.weight",
                                             net.config.size("type_vocab_size"), net.width);
  Value x = net.embed_tokens("embeddings.word_embeddings");
  x = net.add(x, net.embed_types(net.weight(types)));
  x = net.add(x, net.embed_positions(net.weight(position_table(net))));
  return net.layer_norm(x, "embeddings.LayerNorm");
}

// For the rows of `wanted`, which are all of x's or some.
Value self_attention(Network& net, Value wanted, Value x, const Layer& layer) {
  const Heads heads = read_heads(net.config);
  const Value q =
      net.project(wanted, layer / "attention.self.query", heads.query_width(), Bias::Yes);
  const Value k = net.project(x, layer / "attention.self.key", heads.key_width(), Bias::Yes);
  const Value v = net.project(x, layer / "attention.self.value", heads.key_width(), Bias::Yes);
  const Value mixed = net.attend({.queries = q,
                                  .cache = net.write_cache(k, v, heads.keys),
                                  .scale = 1 / std::sqrt(static_cast<float>(heads.size)),
                                  .causal = false});
  return net.project(mixed, layer / "attention.output.dense", net.width, Bias::Yes);
}

Value bert_mlp(Network& net, Value x, const Layer& layer) {
  x = net.project(x, layer / "intermediate.dense", net.config.size("intermediate_size"), Bias::Yes);
  x = net.activate(x, activation(net.config, "hidden_act", "gelu"));
  return net.project(x, layer / "output.dense", net.width, Bias::Yes);
}

Value score(Network& net, Value x) {
  constexpr Activation kTanh{.kind = Activation::Kind::Softcap, .limit = 1};
  x = net.activate(net.project(x, "classifier.dense", net.width, Bias::Yes), kTanh);
  return net.project(x, "classifier.out_proj", 1, Bias::Yes);
}

}  // namespace

Value bert(Network& net) {
  if (net.config.flag("is_decoder")) net.config.reject("is_decoder", "is set: not an encoder");
  if (net.config.string("position_embedding_type", "absolute") != "absolute") {
    net.config.reject("position_embedding_type", "must be absolute");
  }
  // The heads with which it was pretrained.
  for (const char* head : {"pooler.", "cls.", "lm_head."}) net.checkpoint.ignore(head);

  const std::string pooling = net.config.section("retrieval").string("pooling");
  Value x = embeddings(net);
  for (const Layer& layer : net.layers("layer")) {
    // Where one row stands for the input, the last layer needs only keys and values of the others.
    const Value wanted = layer.is_last && pooling != "mean" ? net.pick_rows(x) : x;
    x = net.add(wanted, self_attention(net, wanted, x, layer));
    x = net.layer_norm(x, layer / "attention.output.LayerNorm");
    x = net.layer_norm(net.add(x, bert_mlp(net, x, layer)), layer / "output.LayerNorm");
  }
  if (pooling == "score") return score(net, x);
  return pooling == "mean" ? net.pool(x) : x;
}

}  // namespace lanner::models
