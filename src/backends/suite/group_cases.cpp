// The ops on a row's heads or groups, and attention to a latent or to chosen blocks.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/suite/cases.h"
#include "base/error.h"

namespace lanner::suite {
namespace {

void add_head_linear_cases(Cases& cases) {
  struct Stack {
    Format format;
    int heads, inputs, outputs, offset;
  };
  for (const Stack& stack :
       {Stack{Format::BF16, 3, 21, 37, 3}, Stack{Format::Q8_0, 5, 192, 128, 0},
        Stack{Format::Q4_K, 2, 512, 72, 4}, Stack{Format::F16, 2, 64, 160, 0}}) {
    cases.push_back(simple_case(
        str("head_linear_{}x{}", stack.inputs, stack.outputs), kInvariance,
        product_of(stack.format), 2, [stack](Sketch& b) {
          const int width = stack.heads * stack.inputs;
          const Value x = b.input("x", width + stack.offset).columns(stack.offset, width);
          const Projection matrices =
              b.projection(stack.format, stack.outputs, stack.inputs, false, stack.heads);
          const Value y = b.head_linear(x, stack.heads, matrices.weight);
          b.output("y", y);
          b.output("next", b.project(y, Format::BF16, 24));
          b.output("picked", b.head_linear(b.pick_rows(x), stack.heads, matrices.weight));
        }));
  }
}

void add_stream_cases(Cases& cases) {
  using Direction = SumGroups::Direction;
  for (const auto& [groups, size] : {std::pair{4, 320}, {5, 37}}) {
    cases.push_back(
        simple_case(str("groups_{}x{}", groups, size), kInvariance, Arithmetic::Float32, 2,
                    [groups, size](Sketch& b) {
                      const int width = groups * size;
                      const Value whole = b.input("x", width + 3), x = whole.columns(3, width),
                                  one = x.columns(1, size);
                      const Value gates = x.columns(7, groups);
                      b.output("across", b.sum_groups(x, size, Direction::Across));
                      b.output("within", b.sum_groups(b.multiply(x, x), size, Direction::Within));
                      b.output("own gains", b.norm(x, b.rms(width), size));
                      b.output("copies", b.repeat({.in = one, .copies = groups}));
                      const Value joined = b.repeat({.in = x.columns(5, size),
                                                     .copies = groups,
                                                     .gates = gates,
                                                     .activation = kSigmoid,
                                                     .residual = whole.columns(0, width)});
                      b.output("normalized", b.norm(joined, b.rms(width), size));
                      b.output("joined", joined);
                      b.output("gated", b.repeat({.in = one,
                                                  .copies = groups,
                                                  .gates = gates,
                                                  .activation = kSigmoid,
                                                  .scale = 2,
                                                  .residual = x}));
                      b.output("root", b.activate(x, {Activation::Kind::SigmoidOfRoot}));
                      b.output("square", b.activate(x, {Activation::Kind::ReluSquared}));
                    }));
  }
}

// Prompts in chunks, drafts and decodes, of a sequence that passes `tokens` and of short ones.
Schedule growing(int tokens) {
  Schedule schedule = {{{1, 37, 3}, {2, 1}}, {{0, tokens / 3, 2}, {1, 1}, {2, 6, 6}}};
  schedule.push_back({{0, tokens - tokens / 3, 9}, {2, 18, 0}});
  schedule.insert(schedule.end(), 5, decodes(0, 1));
  schedule.insert(schedule.end(), 3, decodes(0, 4));
  schedule.push_back({{0, 5, 5}});
  schedule.push_back({{0, 16, 16}, {1, 2, 2}});
  schedule.push_back({{0, 19}});
  return schedule;
}

void add_latent_cases(Cases& cases) {
  const auto add = [&](int heads, int key_size, int latent, int traits, int tokens) {
    const auto make = [=] {
      Sketch b;
      const Value x = b.input("x", (heads + 1) * (key_size + latent));
      const Value queries = x.columns(key_size + latent, heads * (key_size + latent));
      const RopeSpec rope = b.rope_spec(key_size / 2, 1.1F);
      const Value key = b.rope(x.columns(0, key_size), key_size, rope);
      const CacheId cache = b.write_cache(key, b.rms_norm(x.columns(key_size, latent)), 1);
      for (const bool picked : {false, true}) {
        const Value own = picked ? b.pick_rows(queries) : queries;
        b.output(picked ? "picked" : "all",
                 b.attend({.queries = b.rope(own.columns(0, heads * key_size), key_size, rope),
                           .cache = cache,
                           .scale = 1.3F / std::sqrt(static_cast<float>(key_size + latent)),
                           .value_queries = own.columns(heads * key_size, heads * latent)}));
      }
      return Scenario{std::move(b).finish(), growing(tokens), Arithmetic::Attention};
    };
    cases.push_back({str("attend_latent_{}x{}", heads, latent), traits, make});
  };
  add(3, 10, 37, kEveryKvType | kInvariance, 290);
  add(20, 64, 512, kLarge, 140);
  add(40, 16, 32, kInvariance | kLarge, 600);

  // As a model has it, between two products by head that pass their results on in rounded form.
  cases.push_back({"attend_latent_absorbed", kLarge, [] {
                     constexpr int kHeads = 2, kKey = 64, kLatent = 512;
                     Sketch b;
                     const auto by_head = [&](Value in, int outputs) {
                       const Projection matrices =
                           b.projection(Format::BF16, outputs, in.width / kHeads, false, kHeads);
                       return b.head_linear(in, kHeads, matrices.weight);
                     };
                     const Value x = b.input("x", kKey + kLatent);
                     Attend op{.queries = x.columns(8, kHeads * kKey), .scale = 0.04F};
                     op.value_queries = by_head(x.columns(200, kHeads * 64), kLatent);
                     op.cache = b.write_cache(x.columns(0, kKey), x.columns(kKey, kLatent), 1);
                     b.output("y", by_head(b.attend(op), 40));
                     return Scenario{std::move(b).finish(), growing(500), Arithmetic::Attention};
                   }});
}

// The list is an input here, since rounding could change a choice.
void fill_block_list(const InputRow& row, int tokens) {
  if (row.input != 1) return;
  const int whole = (row.place.position + 1) / tokens;
  std::vector<int> blocks = row.random.permutation(std::max<int>(whole, row.values.size()));
  blocks.resize(row.values.size());
  std::ranges::sort(blocks);
  std::ranges::copy(blocks, row.values.begin());
}

void add_sparse_cases(Cases& cases) {
  const auto add = [&](int heads, int size, int count, int block_tokens, int traits, int tokens) {
    const auto make = [=] {
      Sketch b;
      const Value x = b.input("qkv", (heads + 4) * size), list = b.input("blocks", count);
      const RopeSpec rope = b.rope_spec(size / 4);
      const Value keys = b.rope(b.rms_norm(x.columns(0, 2 * size), size), size, rope);
      const Value queries = b.rope(b.rms_norm(x.columns(4 * size, heads * size), size), size, rope);
      b.output("y", b.attend({.queries = queries,
                              .cache = b.write_cache(keys, x.columns(2 * size, 2 * size), 2),
                              .scale = 1.3F / std::sqrt(static_cast<float>(size)),
                              .blocks = ChosenBlocks{list, block_tokens}}));
      return Scenario{
          .program = std::move(b).finish(),
          .schedule = growing(tokens),
          .arithmetic = Arithmetic::Attention,
          .edit_input = [=](const InputRow& row) { fill_block_list(row, block_tokens); }};
    };
    cases.push_back({str("attend_blocks_{}x{}", count, block_tokens), traits, make});
  };
  add(6, 40, 5, 4, kEveryKvType | kInvariance, 150);
  add(40, 32, 9, 2, 0, 70);
  add(4, 128, 2, 16, 0, 100);
  add(16, 256, 80, 4, kInvariance | kLarge, 420);

  // One head leaves half of the scores tied at 0.
  for (const auto& [heads, size, count] : {std::tuple{1, 12, 30}, {5, 128, 7}}) {
    const auto make = [heads, size, count] {
      Sketch b;
      const Value x = b.input("x", (heads + 1) * size + 1);
      b.output("blocks", b.choose_blocks({.queries = x.columns(size + 1, heads * size),
                                          .keys = x.columns(1, size),
                                          .rope = b.rope_spec(4, 1.1F),
                                          .block_tokens = heads == 1 ? 2 : 4},
                                         count));
      return Scenario{std::move(b).finish(), growing(heads == 1 ? 1100 : 150), Arithmetic::Float32};
    };
    cases.push_back({str("choose_blocks_{}x{}", heads, size), kInvariance, make});
  }
}

}  // namespace

void add_group_cases(Cases& cases) {
  add_head_linear_cases(cases);
  add_stream_cases(cases);
  add_latent_cases(cases);
  add_sparse_cases(cases);
}

}  // namespace lanner::suite
