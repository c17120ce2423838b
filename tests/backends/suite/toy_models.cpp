#include "backends/suite/toy_models.h"

namespace lanner::suite {
namespace {

constexpr int kWidth = 256;
constexpr float kEmbedScale = 16;

WeightId add_table(Sketch& b, Format format) {
  return b.matrix(format, kToyVocabulary, kWidth, 1 / kEmbedScale);
}

Value last_rows_logits(Sketch& b, Value x, WeightId table) {
  return b.linear(b.rms_norm(b.pick_rows(x)), {table});
}

// Biases further apart than the products can move them, so that rounding cannot change the choice.
Value steady_router(Sketch& b, Value x, int experts) {
  std::vector<float> bias;
  for (const int rank : b.random.permutation(experts)) bias.push_back(0.5F * rank);
  return b.linear(x, {b.matrix(Format::F32, experts, kWidth, 0.003F), b.floats(bias)});
}

}  // namespace

Program toy_llama(Format format, Format tied, int layers, bool head_norms) {
  Sketch b;
  const WeightId table = add_table(b, tied);
  const RopeSpec rope = b.rope_spec(32);
  const auto turn = [&](Value heads) {
    return b.rope(head_norms ? b.rms_norm(heads, 64) : heads, 64, rope);
  };
  Value x = b.embed(table, kEmbedScale);
  for (int layer = 0; layer < layers; ++layer) {
    b.begin_layer();
    const Value n = b.rms_norm(x);
    const Value q = turn(b.project(n, format, 256)), k = turn(b.project(n, format, 128));
    const CacheId cache = b.write_cache(k, b.project(n, tied, 128), 2);
    const Value attended = b.attend({.queries = q, .cache = cache, .scale = 0.125F});
    x = b.add(x, b.project(attended, format, kWidth));
    x = b.add(x, b.project(b.gated(b.rms_norm(x), format, 512), tied, kWidth));
  }
  b.end_layers();
  const Value logits = last_rows_logits(b, x, table);
  return std::move(b).finish(logits);
}

Program toy_gpt2(Format format, int layers) {
  Sketch b;
  const WeightId table = add_table(b, format);
  const auto normed = [&](Value x) { return b.norm(x, b.layer_norm(kWidth)); };
  Value x = b.embed(table, kEmbedScale);
  x = b.add(x, b.embed_positions(b.matrix(Format::F32, 512, kWidth, 0.5F)));
  for (int layer = 0; layer < layers; ++layer) {
    b.begin_layer();
    const Value qkv = b.project(normed(x), format, 3 * 96, true);
    const CacheId cache = b.write_cache(qkv.columns(96, 96), qkv.columns(192, 96), 3);
    const Value attended =
        b.attend({.queries = qkv.columns(0, 96), .cache = cache, .scale = 0.15F});
    x = b.add(x, b.project(attended, format, kWidth, true));
    const Value hidden = b.activate(b.project(normed(x), format, 352, true), kGelu);
    x = b.add(x, b.project(hidden, format, kWidth, true));
  }
  b.end_layers();
  const Value logits = b.linear(normed(b.pick_rows(x)), {table});
  return std::move(b).finish(logits);
}

Program toy_gpt_oss() {
  Sketch b;
  const RopeSpec rope = b.rope_spec(32, 1.2F);
  Value x = b.embed(add_table(b, Format::Q8_0), kEmbedScale);
  for (const int window : {24, 0}) {
    b.begin_layer();
    Value n = b.rms_norm(x);
    const Value q = b.rope(b.project(n, Format::Q8_0, 512, true), 64, rope);
    const Value k = b.rope(b.project(n, Format::Q8_0, 64, true), 64, rope);
    const CacheId cache = b.write_cache(k, b.project(n, Format::Q8_0, 64, true), 1, window);
    const Value attended =
        b.attend({.queries = q, .cache = cache, .scale = 0.08F, .sinks = b.vector(8, 1, 2)});
    x = b.add(x, b.project(attended, Format::Q8_0, kWidth, true));

    n = b.rms_norm(x);
    ExpertsSpec spec = b.experts_spec(Format::MXFP4, kWidth, 96, 8, 4, true);
    spec.activation = kClampedSwiglu;
    x = b.add(x, b.experts(n, steady_router(b, n, 8), spec));
  }
  b.end_layers();
  const Value logits = last_rows_logits(b, x, add_table(b, Format::Q8_0));
  return std::move(b).finish(logits);
}

Program toy_gemma(Format format, bool experts) {
  constexpr int kLayers = 3, kPerLayer = 32;
  Sketch b;
  const WeightId table = add_table(b, format);
  Value x = b.embed(table, kEmbedScale);
  const Value projected = b.rms_norm(b.project(x, format, kLayers * kPerLayer), kPerLayer);
  const WeightId per_layer_table = b.matrix(format, kToyVocabulary, kLayers * kPerLayer, 0.2F);
  Value per_layer = b.add(projected, b.embed(per_layer_table, 5), 0.7F);

  const RopeSpec ropes[] = {b.rope_spec(32), b.rope_spec(64)};
  for (int layer = 0; layer < kLayers; ++layer) {
    b.begin_layer();
    const bool global = layer == 1, reads_donor = layer == 2;
    if (reads_donor) {
      x = b.pick_rows(x);
      per_layer = b.pick_rows(per_layer);
    }
    const int head = global ? 128 : 64;
    const auto turn = [&](Value heads) {
      return b.rope(b.rms_norm(heads, head), head, ropes[global]);
    };
    const Value n = b.rms_norm(x);
    const Value q = turn(b.project(n, format, 256));
    CacheId cache = 0;
    if (!reads_donor) {
      const Value k = b.project(n, format, head), v = global ? k : b.project(n, format, head);
      const Value keys = turn(k);
      cache = b.write_cache(keys, b.norm(v, kGainless, head), 1, global ? 0 : 40);
    }
    const Value attended = b.attend({.queries = q, .cache = cache, .scale = 0.08F});
    x = b.add(x, b.rms_norm(b.project(attended, format, kWidth)));

    Value mixed = b.project(b.gated(b.rms_norm(x), format, 320, kGelu), format, kWidth);
    if (experts && layer == 0) {
      ExpertsSpec spec = b.experts_spec(format, kWidth, 96, 6, 2, false);
      spec.activation = kGelu;
      spec.expert_scales = b.vector(6, 0.2F, 1);
      const Value router = steady_router(b, b.rms_norm(x), 6);
      mixed = b.rms_norm(mixed);
      mixed = b.add(mixed, b.rms_norm(b.experts(b.rms_norm(x), router, spec)));
    }
    x = b.add(x, b.rms_norm(mixed));

    const Value gated = b.activate(b.project(x, format, kPerLayer), kGelu,
                                   per_layer.columns(layer * kPerLayer, kPerLayer));
    x = b.scale(b.add(x, b.rms_norm(b.project(gated, format, kWidth))), 0.9F);
  }
  b.end_layers();
  const Value logits = b.activate(last_rows_logits(b, x, table), {Activation::Kind::Softcap, 4});
  return std::move(b).finish(logits);
}

}  // namespace lanner::suite
