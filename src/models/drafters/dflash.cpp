// DFlash: a few Qwen3 layers that guess a whole block in one pass. Their caches hold projections of
// the model's residual streams, and the block's own keys and values are overwritten later. The
// second version wraps each attention and MLP in convolutions along the block, and has a selector.

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "models/drafters/head_network.h"
#include "program/step.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

class DFlash {
 public:
  explicit DFlash(HeadNetwork& net) : net_(net), config_(net.config), heads_(read_heads(config_)) {}

  void upkeep() {
    std::vector<Value> streams;
    for (const int64_t layer : layers_read()) streams.push_back(net_.entering(layer + 1));
    const Value context =
        net_.rms_norm(net_.project_joined(streams, "fc", net_.width), "hidden_norm");
    for (int index = 0; index < config_.size("num_hidden_layers"); ++index) {
      const Layer layer = net_.own_layer(index);
      const auto projection = [&](const char* module) {
        return net_.projection(layer / module, heads_.key_width(), net_.width, bias());
      };
      Stored& stored =
          stored_.emplace_back(projection("self_attn.k_proj"), projection("self_attn.v_proj"),
                               net_.gain_of(layer / "self_attn.k_norm", heads_.size));
      const auto [keys, values] = keys_and_values(context, layer);
      stored.cache = net_.write_cache(keys, values, heads_.keys, layer.window);
    }
  }

  Value draft() {
    Value x = net_.embed_as_model(positive(config_, "input_embedding_scale", 1));
    for (int index = 0; index < std::ssize(stored_); ++index) {
      const Layer layer = net_.own_layer(index);
      Value y = net_.rms_norm(x, layer / "input_layernorm");
      x = net_.add(x, convolved(y, layer / "attention_conv",
                                [&](Value in) { return block_attention(in, layer); }));
      y = net_.rms_norm(x, layer / "post_attention_layernorm");
      x = net_.add(x, convolved(y, layer / "mlp_conv",
                                [&](Value in) { return dense_mlp(net_, in, layer); }));
    }
    return net_.pick_rows(x);
  }

 private:
  // What a layer's upkeep and draft share.
  struct Stored {
    Projection keys, values;
    NormSpec key_norm;
    CacheId cache = 0;
  };

  Bias bias() const { return net_.bias("attention_bias"); }

  // The layers whose outputs it reads. By default they are spread from the second to the third
  // last.
  std::vector<int64_t> layers_read() const {
    std::vector<int64_t> layers = config_.integers("target_layer_ids");
    if (std::ssize(layers) > kMaxLayers) config_.reject("target_layer_ids", "is too long");
    for (int64_t& layer : layers) layer = std::min<int64_t>(layer, kMaxLayers);
    if (!layers.empty()) return layers;
    const int count = config_.size("num_hidden_layers"), all = net_.model_layers();
    if (count == 1) return {all / 2};
    for (int i = 0; i < count; ++i) layers.push_back(std::lrint(1 + i * (all - 4.0) / (count - 1)));
    return layers;
  }

  std::pair<Value, Value> keys_and_values(Value x, const Layer& layer) {
    const Stored& stored = stored_[layer.index];
    const Value keys = net_.linear(x, stored.keys);
    const Value values = net_.linear(x, stored.values);
    return {net_.rotate(net_.norm(keys, stored.key_norm, heads_.size), layer, heads_.size), values};
  }

  Value block_attention(Value x, const Layer& layer) {
    Value q = net_.project(x, layer / "self_attn.q_proj", heads_.query_width(), bias());
    const auto [keys, values] = keys_and_values(x, layer);
    q = net_.rotate(net_.rms_norm(q, layer / "self_attn.q_norm", heads_.size), layer, heads_.size);
    net_.rewrite_cache(stored_[layer.index].cache, keys, values);
    x = net_.attend({.queries = q,
                     .cache = stored_[layer.index].cache,
                     .scale = 1 / std::sqrt(static_cast<float>(heads_.size)),
                     .causal = config_.flag("block_is_causal", layer.window > 0)});
    return net_.project(x, layer / "self_attn.o_proj", net_.width, bias());
  }

  // Filters a block's input and its output. A tap is a base for each column, plus a term for each
  // group of columns that is projected from the input.
  Value convolved(Value x, const std::string& module, const std::function<Value(Value)>& block) {
    if (!config_.has("conv_kernel_size")) return block(x);
    const int taps = config_.size("conv_kernel_size"), group = config_.size("conv_group_size");
    if (taps > kMaxConvTaps) config_.reject("conv_kernel_size", str("is over {}", kMaxConvTaps));
    if (net_.width % group != 0) config_.reject("conv_group_size", "must divide the hidden size");
    const int groups = net_.width / group;
    const Weight bases = net_.checkpoint.matrix(module + ".base_kernel", 2 * taps, net_.width);
    const Value terms = net_.project(x, module + ".kernel_projection", int64_t{2} * taps * groups);
    const auto filter = [&](Value rows, int side) {
      std::optional<Value> sum;
      for (int tap = side * taps; tap < (side + 1) * taps; ++tap) {
        if (sum) rows = net_.recall(rows, Recall::From::Nowhere, rows.width);
        std::vector<int> columns(net_.width);
        for (int c = 0; c < net_.width; ++c) columns[c] = tap * groups + c / group;
        const Value term = net_.pick_columns(terms, "groups of columns", columns);
        const Value factor = net_.add(term, net_.constant(slice_rows(bases, tap, 1)));
        const Value product = net_.multiply(rows, factor);
        sum = sum ? net_.add(*sum, product) : product;
      }
      return sum.value();
    };
    return filter(block(filter(x, 0)), 1);
  }

  HeadNetwork& net_;
  const Config& config_;
  const Heads heads_;
  std::vector<Stored> stored_;
};

}  // namespace

Model dflash_head(HeadNetwork net) {
  const Config& config = net.config;
  const int vocabulary = net.model().vocabulary_size;
  if (net.checkpoint.has("d2t") || net.checkpoint.has("markov_w1.weight") ||
      net.checkpoint.has("markov_head.markov_w1.weight")) {
    fail("{}: lanner cannot run DSpark, or DFlash with a smaller vocabulary",
         net.checkpoint.source());
  }
  net.expect("a hidden size", net.width, net.model_width());
  net.expect("a vocabulary", config.size("vocab_size"), vocabulary);
  net.expect("a layer count", config.size("num_target_layers", net.model_layers()),
             net.model_layers());
  DraftHead head{.name = "DFlash",
                 .steps = DraftHead::Steps::Block,
                 .block_rows = config.size("block_size", 16),
                 .mask = config.size("mask_token_id", vocabulary)};
  if (head.block_rows < 2 || head.block_rows > kKeptPositions) {
    config.reject("block_size", str("must be from 2 to {}", kKeptPositions));
  }
  if (head.mask >= vocabulary) config.reject("mask_token_id", "must be a token of the model");

  DFlash layers(net);
  layers.upkeep();
  net.begin_draft();
  HeadNetwork::Ending ending{
      .stream = layers.draft(),
      .norm = net.gain_of("norm", net.width),
      .output = net.model_output(),
      .scale = positive(config, "output_multiplier", 1),
      .softcap = static_cast<float>(config.number("final_logit_softcapping", 0))};
  if (config.has("selector_rank")) {
    const int rank = config.size("selector_rank");
    const auto codebook = [&](const char* name) {
      return net.checkpoint.matrix(str("candidate_selector.{}_codebook", name), vocabulary, rank);
    };
    head.name = "DFlash 2";
    head.selector = {std::min(config.size("selector_top_k"), kMaxTopLogprobs),
                     codebook("predecessor"), codebook("successor")};
    ending.selection =
        net.project(net.normed(ending), "candidate_selector.hidden_projection", rank);
  }
  for (const char* copy : {"embed_tokens.", "lm_head."}) net.checkpoint.ignore(copy);
  return std::move(net).finish_head(std::move(head), ending);
}

}  // namespace lanner::models
