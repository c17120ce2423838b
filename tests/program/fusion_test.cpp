// What fusion makes. That the result computes the same is the op suite's concern.

#include "program/fusion.h"

#include <gtest/gtest.h>

#include "backends/suite/sketch.h"
#include "backends/suite/toy_models.h"
#include "program/op_description.h"
#include "program/printer.h"

namespace lanner::suite {
namespace {

// An op's name with what was fused into it.
std::string summary(const Op& op) {
  std::string text(op_name(op));
  const auto mark = [&](bool present, const std::string& what) {
    text += present ? "+" + what : "";
  };
  if (const auto* linear = std::get_if<Linear>(&op)) {
    mark(linear->norm.has_value(), "norm");
    mark(linear->parts.size() > 1, linear->gated ? "gated" : std::to_string(linear->parts.size()));
    mark(linear->activation && !linear->gated, linear->up ? "activation_up" : "activation");
    mark(linear->residual.has_value(), "residual");
  } else if (const auto* experts = std::get_if<Experts>(&op)) {
    mark(experts->norm.has_value(), "norm");
    mark(experts->shared.has_value(), "shared");
    mark(experts->residual.has_value(), "residual");
  } else if (const auto* prepare = std::get_if<PrepareAttention>(&op)) {
    text = "prepare";
    mark(prepare->query_norm.has_value(), "q");
    mark(prepare->key_norm.has_value(), "k");
    mark(prepare->value_norm.has_value(), "v");
    mark(prepare->rope.has_value(), "rope");
    mark(prepare->write.has_value(), "write");
  } else if (const auto* sandwich = std::get_if<NormResidual>(&op)) {
    mark(sandwich->scale != 1, "scale");
  }
  return text;
}

std::string fused(const Program& program, const Fusions& fusions = Fusions::all()) {
  std::string text;
  for (const Op& op : fuse(program, fusions).ops) text += (text.empty() ? "" : " ") + summary(op);
  return text;
}

TEST(Fusion, Llama) {
  EXPECT_EQ(fused(toy_llama(Format::Q4_K, Format::Q6_K, 1, true)),
            "embed linear+norm+3 prepare+q+k+rope+write attend linear+residual linear+norm+gated "
            "linear+residual pick_rows linear+norm");
}

TEST(Fusion, Gpt2KeepsItsLayerNorms) {
  EXPECT_EQ(fused(toy_gpt2(Format::Q8_0, 1)),
            "embed embed combine norm linear prepare+write attend linear+residual norm "
            "linear+activation linear+residual pick_rows norm linear");
}

TEST(Fusion, GptOssNormGoesIntoRouterAndExperts) {
  const std::string layer =
      "linear+norm+3 prepare+rope+write attend linear+residual linear+norm route "
      "experts+norm+residual ";
  EXPECT_EQ(fused(toy_gpt_oss()), "embed " + layer + layer + "pick_rows linear+norm");
}

TEST(Fusion, SharedExpertJoinsTheRoutedOnes) {
  Sketch b;
  b.output("y", with_shared_expert(b, b.input("x", 96), b.input("scores", 7), 2));
  EXPECT_EQ(fused(std::move(b).finish()), "route experts+norm+shared+residual");
}

TEST(Fusion, GatedNormLeavesItsGateToJoinOtherParts) {
  Sketch b;
  const Value x = b.input("x", 64);
  const Value y = b.project(x, Format::F32, 32), z = b.project(x, Format::F32, 32);
  b.output("y", b.activate(z, {}, b.rms_norm(y, 16)));
  EXPECT_EQ(fused(std::move(b).finish()), "linear+2 gated_norm");
}

TEST(Fusion, NarrowProductOfLongRowsJoinsItsSibling) {
  const auto with_width = [](int width) {
    Sketch b;
    const Value x = b.input("x", width);
    b.output("y", b.activate(b.project(x, Format::F16, 8), {}));
    b.output("z", b.project(x, Format::F16, 2));
    return fused(std::move(b).finish());
  };
  EXPECT_EQ(with_width(4096), "linear+2 activate");
  EXPECT_EQ(with_width(64), "linear+activation linear");
}

TEST(Fusion, Gemma) {
  const std::string rest =
      " attend linear norm_residual linear+norm+gated linear norm_residual linear+activation_up "
      "linear norm_residual+scale ";
  EXPECT_EQ(fused(toy_gemma(Format::Q8_0, false)),
            "embed linear norm embed combine linear+norm+3 prepare+q+k+v+rope+write" + rest +
                "linear+norm+2 prepare+q+k+v+rope+write" + rest +
                "pick_rows pick_rows linear+norm prepare+q+rope" + rest + "linear+norm+activation");
}

TEST(Fusion, EverySubsetReadsOnlyWhatIsWritten) {
  const Program model = toy_gemma(Format::Q8_0, true);
  for (int bits = 0; bits < 64; ++bits) {
    const auto bit = [&](int i) { return (bits >> i & 1) != 0; };
    const Program program = fuse(model, {bit(0), bit(1), bit(2), bit(3), bit(4), bit(5)});
    EXPECT_EQ(program.weights.size(), model.weights.size());
    std::vector<bool> written(program.buffers.size());
    for (const Op& op : program.ops) {
      for (const Value value : values_read(op)) {
        ASSERT_TRUE(written[value.buffer]) << print_program(program);
        ASSERT_LE(value.offset + value.width, program.buffers[value.buffer].width);
      }
      if (const auto out = value_written(op)) {
        ASSERT_FALSE(written[out->buffer]);
        ASSERT_EQ(out->width, program.buffers[out->buffer].width);
        written[out->buffer] = true;
      }
    }
    EXPECT_EQ(written, std::vector(written.size(), true));
    // Each pattern but the plain residual occurs in this model.
    EXPECT_EQ(program.ops.size() < model.ops.size(), (bits & ~4) != 0);
  }
}

TEST(Fusion, LeavesWhatOnlyLooksLikeAPattern) {
  using Write = Value (*)(Sketch&, Value);
  constexpr Format kF32 = Format::F32;
  const std::pair<Write, const char*> cases[] = {
      {[](Sketch& b, Value x) { return b.add(x, b.project(x, kF32, 8), 0.5F); }, "linear combine"},
      {[](Sketch& b, Value x) { return b.multiply(x, b.project(x, kF32, 8)); }, "linear combine"},
      {[](Sketch& b, Value x) { return b.add(x, b.project(x, kF32, 9).columns(0, 8)); },
       "linear combine"},
      {[](Sketch& b, Value x) { return b.add(x, b.gated(x, kF32, 8)); }, "linear+gated combine"},
      {[](Sketch& b, Value x) { return b.project(b.rms_norm(x, 4), kF32, 8); }, "norm linear"},
      {[](Sketch& b, Value x) { return b.scale(b.add(x, b.rms_norm(x), 2), 3); },
       "norm_residual+scale combine"},
      {[](Sketch& b, Value x) {
         const Value y = b.project(x, kF32, 8);
         b.output("also", y);
         return b.activate(y, {});
       },
       "linear activate"},
      {[](Sketch& b, Value x) {
         const Value n = b.rms_norm(x);
         return b.add(n, b.project(n, kF32, 8));
       },
       "norm linear+residual"},
      {[](Sketch& b, Value x) {
         const Value up = b.project(x, Format::F16, 8);
         return b.activate(b.project(x, kF32, 8), {}, up);
       },
       "linear linear+activation_up"},
      {[](Sketch& b, Value x) {
         for (int i = 0; i < 4; ++i) b.output("part", b.project(x, kF32, 8));
         return b.project(x, kF32, 8);
       },
       "linear+3 linear+2"},
      {[](Sketch& b, Value x) {
         const CacheId cache = b.write_cache(b.rope(x, 8, b.rope_spec(4)), x, 1);
         return b.attend({.queries = b.rope(x, 8, b.rope_spec(2)), .cache = cache});
       },
       "rope rope prepare+write attend"},
      {[](Sketch& b, Value x) {
         const RopeSpec rope = b.rope_spec(4);
         const CacheId cache = b.write_cache(b.rope(x, 8, rope), x, 1);
         return b.attend({.queries = b.rope(b.pick_rows(x), 8, rope), .cache = cache});
       },
       "rope kv_write pick_rows prepare+rope attend"},
  };
  for (const auto& [write, expected] : cases) {
    Sketch b;
    b.output("y", write(b, b.input("x", 8)));
    EXPECT_EQ(fused(std::move(b).finish()), expected);
  }
}

TEST(Fusion, DropsDeadWorkAndMovesReadersIntoParts) {
  Sketch b;
  const Value x = b.input("x", 8);
  b.project(x, Format::F32, 5);
  const Value n = b.rms_norm(x), q = b.project(n, Format::F16, 4);
  const Value kv = b.project(n, Format::BF16, 6, true);
  const CacheId cache = b.write_cache(kv.columns(0, 4), kv.columns(4, 2), 1, 9);
  b.output("y", b.pick_rows(b.attend({.queries = q, .cache = cache, .scale = 0.5F})));
  b.output("v", kv.columns(4, 2));
  const Program program = fuse(std::move(b).finish(), Fusions::all());
  EXPECT_EQ(program.weights.size(), 4);
  EXPECT_EQ(print_program(program),
            R"(cache 0: heads=1, key_size=4, value_size=2, window=9
%0 [rows, 8] = input x
%1 [rows, 10] = linear(%0, norm=rms(gain=w1:f32, epsilon=1e-05), w2:f16, w3:bf16 + w4:bf16)
%4 [rows, 4] = prepare_attention(%1[0:4], head_size=4, write=(cache 0, %1[4:8], %1[8:10]))
%2 [rows, 2] = attend(%4, cache 0, heads=1, scale=0.5, window=9)
%3 [picked, 2] = pick_rows(%2)
output y = %3
output v = %1[8:10]
)");
}

}  // namespace
}  // namespace lanner::suite
