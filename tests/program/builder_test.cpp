#include <gtest/gtest.h>

#include "backends/suite/sketch.h"
#include "base/error.h"
#include "program/buffer_plan.h"

namespace lanner {
namespace {

WeightId zeros(Builder& b, std::string name, int rows, int cols) {
  return b.weight(owned_weight(std::move(name), cols, std::vector<float>(rows * cols)));
}

TEST(Builder, NamesTheWeightThatDoesNotFit) {
  using Write = void (*)(Builder&, Value);
  const std::pair<Write, const char*> cases[] = {
      {[](Builder& b, Value x) { b.linear(x, {zeros(b, "up", 4, 6)}); },
       "up has shape [4, 6], expected [4, 8]"},
      {[](Builder& b, Value x) { b.linear(x, {zeros(b, "up", 4, 8), zeros(b, "bias", 1, 5)}); },
       "bias has shape [1, 5], expected [1, 4]"},
      {[](Builder& b, Value x) { b.norm(x, {.gain = zeros(b, "gain", 1, 6)}, 4); },
       "gain has shape [1, 6], expected [1, 4]"},
      {[](Builder& b, Value x) { b.add(x, b.norm(b.linear(x, {zeros(b, "down", 7, 8)}), {})); },
       "the output of down is 7 wide, but input x is 8 wide"},
      {[](Builder& b, Value x) { b.add(x, b.pick_rows(x)); },
       "only one of input x and input x has picked rows"},
      {[](Builder& b, Value x) { b.scale(b.linear(x, {zeros(b, "qkv", 9, 8)}).columns(8, 4), 2); },
       "the output of qkv is 9 wide, but 4 columns from column 8 are read"},
      {[](Builder& b, Value x) { b.rope(x, 4, {zeros(b, "rope", 1, 3)}); },
       "rope turns 6 columns, but a head has 4"},
      {[](Builder& b, Value x) { b.write_cache(x, x, 0); },
       "input x is 8 wide, which is not 0 whole heads"},
      {[](Builder& b, Value x) {
         b.attend(
             {.queries = b.linear(x, {zeros(b, "q", 12, 8)}), .cache = b.write_cache(x, x, 2)});
       },
       "the output of q has 3 heads, which is not a multiple of the 2 key heads"},
      {[](Builder& b, Value x) {
         b.attend({.queries = x, .cache = b.write_cache(x, x, 2, 16), .window = 17});
       },
       "attention has a window of 17, but its cache keeps 16 tokens"},
      {[](Builder& b, Value x) {
         const Projection gate{zeros(b, "gate", 6, 8)};
         b.experts(x, x.columns(0, 2),
                   {.gate = gate, .up = gate, .down = {zeros(b, "down", 16, 4)}, .count = 1});
       },
       "down has shape [16, 4], expected [16, 3]"},
      {[](Builder& b, Value x) { b.experts(x, x, {.count = 9}); },
       "input x scores 8 experts, but each token is to use 9"},
  };
  for (const auto& [write, message] : cases) {
    Builder b;
    try {
      write(b, b.input("x", 8));
      ADD_FAILURE() << "accepted: " << message;
    } catch (const Error& error) {
      EXPECT_STREQ(error.what(), message);
    }
  }
}

TEST(Builder, GroupsCachesByWindow) {
  Builder b;
  const Value x = b.input("x", 8);
  for (const int window : {128, 0, 128}) {
    b.attend({.queries = x, .cache = b.write_cache(x, x.columns(0, 6), 2, window)});
  }
  const Program program = std::move(b).finish();
  ASSERT_EQ(program.groups.size(), 2);
  EXPECT_EQ(program.groups[program.caches[1].group].window, 0);
  EXPECT_EQ(program.caches[0].group, program.caches[2].group);
  const auto& last = std::get<Attend>(program.ops.back());
  EXPECT_EQ(std::tuple(last.window, last.heads, last.out.width), std::tuple(128, 2, 6));
}

TEST(BufferPlan, KeepsLiveBuffersApart) {
  suite::Random random(3);
  std::vector<Lifetime> lifetimes;
  for (int i = 0; i < 300; ++i) {
    const int first = random.below(100);
    lifetimes.push_back({1 + random.below(5000), first, first + random.below(12)});
  }
  const BufferPlan plan = plan_buffers(lifetimes, 64);
  for (size_t i = 0; i < lifetimes.size(); ++i) {
    const Lifetime& a = lifetimes[i];
    ASSERT_EQ(plan.offsets[i] % 64, 0);
    ASSERT_LE(plan.offsets[i] + a.bytes, plan.bytes);
    for (size_t j = 0; j < i; ++j) {
      const Lifetime& b = lifetimes[j];
      if (a.last_op < b.first_op || b.last_op < a.first_op) continue;
      ASSERT_TRUE(plan.offsets[i] + a.bytes <= plan.offsets[j] ||
                  plan.offsets[j] + b.bytes <= plan.offsets[i]);
    }
  }
}

TEST(BufferPlan, AChainNeedsTwoBuffersBesideItsOutputs) {
  Builder b;
  Value x = b.input("x", 16);
  for (int i = 0; i < 20; ++i) {
    x = b.scale(x, 2);
    if (i == 3) b.output("early", x);
  }
  b.output("late", x);
  const Program program = std::move(b).finish();
  EXPECT_EQ(plan_buffers(buffer_lifetimes(program, 10, 1), 64).bytes, 3 * 10 * 16 * 4);
}

}  // namespace
}  // namespace lanner
