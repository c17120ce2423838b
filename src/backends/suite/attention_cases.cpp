#include <cmath>

#include "backends/suite/cases.h"
#include "base/error.h"
#include "program/shared_cache.h"

namespace lanner::suite {
namespace {

struct Shape {
  int heads = 4, kv_heads = 2;
  int key_size = 64, value_size = key_size;
  int window = 0;
  int cache_window = window;
  float softcap = 0;
  bool slopes = false, sinks = false, mask = false, causal = true;
  int rope_pairs = 0;
  bool norms = false;
  bool keys_as_values = false;
  bool picked = false;     // only picked rows have queries
  bool donor = false;      // a second layer reads the same cache, on all rows and on picked ones
  bool after_fp8 = false;  // the inputs are the result of such a product
  bool uneven = false;     // see vary_sizes
  std::optional<Encoding> then;  // the result is the input of a product
};

constexpr int kMaskWidth = 150;

// Prefills, later chunks, mixed steps and decodes that cross pages. Sequence 4 gets used pages.
Schedule short_sequences() {
  Schedule schedule = {{{0, 70, 3}, {1, 1}, {2, 33, 0}},
                       {{0, 150, 20}, {1, 1}, {3, 17}},
                       {{2, 9, 0}},
                       {{0, 1}, {2, 85, 2}, {1, 1}, {3, 8, 8}}};
  schedule.insert(schedule.end(), 9, decodes(0, 4));
  schedule.insert(schedule.end(), 2, decodes(1, 1));
  schedule.push_back({{4, 3}});
  schedule.push_back({{4, 130}});
  schedule.push_back(decodes(4, 1));
  return schedule;
}

// One sequence reaches `tokens` in uneven chunks, then decodes alone and beside short ones.
Schedule long_sequence(int tokens) {
  Schedule schedule = {{{1, 300, 5}}};
  for (int done = 0; done < tokens; done += 531) {
    schedule.push_back({{0, std::min(531, tokens - done), 9}, {1, 1}});
  }
  schedule.insert(schedule.end(), 3, decodes(0, 1));
  schedule.insert(schedule.end(), 3, decodes(0, 3));
  schedule.push_back({{2, 40}, {0, 1}, {1, 1}});
  schedule.push_back({{0, 5, 5}});
  return schedule;
}

// After `tokens`, steps that check drafts: of several lengths and alignments, alone and together.
Schedule drafts(int tokens) {
  Schedule schedule = {{{0, tokens}, {1, 30}}};
  for (const int rows : {5, 5, 5, 5, 16, 16, 2, 13}) schedule.push_back({{0, rows, rows}});
  for (const int rows : {3, 4, 2}) {
    schedule.push_back({{0, rows, rows}, {1, 6 - rows, 6 - rows}, {2, 1}});
  }
  schedule.push_back({{1, 16, 16}, {0, 32, 32}, {2, 7, 7}});
  // Enough to fill the largest GPU, which then shares more of its reads.
  auto& crowd = schedule.emplace_back();
  for (int i = 0; i < 40; ++i) crowd.push_back({i, 16 - i % 16, 16 - i % 16});
  return schedule;
}

// So many decodes that a GPU deals their keys out evenly. One is long enough for many to share.
Schedule crowd() {
  constexpr int kSequences = 210;
  Schedule schedule = {{{0, 2100}}, {}, decodes(0, kSequences), decodes(1, kSequences - 1)};
  for (int i = 1; i < kSequences; ++i) schedule[1].push_back({i, 1 + (i % 8 == 0 ? i : i % 5)});
  schedule.push_back(decodes(0, kSequences));
  schedule.back()[1] = {1, 3, 3};
  schedule.back()[2] = {2, 20};
  return schedule;
}

Schedule many_sequences() {
  Schedule schedule(1);
  for (int sequence = 0; sequence < 70; ++sequence) {
    schedule[0].push_back({sequence, 1 + sequence * 7 % 19});
  }
  for (const int count : {70, 33, 17, 9, 8, 70}) schedule.push_back(decodes(70 - count, count));
  return schedule;
}

// A third of the rows see only themselves among this step's keys.
void fill_mask(const InputRow& row) {
  if (row.input != 1) return;
  for (int j = 0; j < kMaskWidth; ++j) {
    const bool hidden = row.place.position % 3 == 0 || row.random.below(3) == 0;
    if (hidden && j != row.row_in_chunk) row.values[j] = -INFINITY;
  }
}

// Huge queries meet tiny keys, and along a sequence the values go from zero to huge and back.
void vary_sizes(const Shape& shape, const InputRow& row) {
  const int queries = shape.heads * shape.key_size, keys = shape.kv_heads * shape.key_size;
  constexpr float kValueSizes[] = {0, 1e-3F, 1, 1e3F, 1e-2F};
  const float value_size = kValueSizes[(row.place.position / 40 + row.place.sequence) % 5];
  for (int i = 0; i < std::ssize(row.values); ++i) {
    row.values[i] *= i < queries ? 0x1p9F : i < queries + keys ? 0x1p-9F : value_size;
  }
}

Program attention_program(const Shape& shape) {
  Sketch b;
  const int query_width = shape.heads * shape.key_size, key_width = shape.kv_heads * shape.key_size;
  const int value_width = shape.kv_heads * shape.value_size;
  const int width = query_width + key_width + value_width;
  const Value x =
      shape.after_fp8 ? b.project(b.input("x", 128), kFp8WithInputs, width) : b.input("qkv", width);
  const std::optional<RopeSpec> rope =
      shape.rope_pairs != 0 ? std::optional(b.rope_spec(shape.rope_pairs, 1.1F)) : std::nullopt;
  const auto prepare = [&](Value heads) {
    if (shape.norms) heads = b.rms_norm(heads, shape.key_size);
    return rope ? b.rope(heads, shape.key_size, *rope) : heads;
  };

  const Value keys = x.columns(query_width, key_width);
  Value values = shape.keys_as_values ? keys : x.columns(query_width + key_width, value_width);
  if (shape.norms) values = b.norm(values, kGainless, shape.value_size);
  // Scores with a deviation near 1.5 are peaked enough that a missing key shows.
  Attend op{.cache = b.write_cache(prepare(keys), values, shape.kv_heads, shape.cache_window),
            .scale = (rope ? 1.2F : 1.5F) / std::sqrt(static_cast<float>(shape.key_size)),
            .softcap = shape.softcap,
            .window = shape.window,
            .causal = shape.causal};
  if (shape.slopes) {
    std::vector<float> slopes(shape.heads);
    for (int h = 0; h < shape.heads; ++h) slopes[h] = std::exp2(-8.0F * (h + 1) / shape.heads);
    op.slopes = b.floats(slopes);
  }
  if (shape.sinks) op.sinks = b.vector(shape.heads, 1.5F, 3);
  if (shape.mask) op.mask = b.input("mask", kMaskWidth);

  const auto attend = [&](std::string name, Value queries, bool picked) {
    Attend layer = op;
    layer.queries = prepare(picked ? b.pick_rows(queries) : queries);
    if (picked && op.mask) layer.mask = b.pick_rows(*op.mask);
    const Value out = b.attend(layer);
    b.output(std::move(name), shape.then ? b.project(out, *shape.then, 64) : out);
  };
  attend("out", x.columns(0, query_width), shape.picked);
  if (shape.donor) {
    const Value queries = b.input("later queries", query_width);
    attend("donor", queries, false);
    attend("donor picked", queries, true);
  }
  return std::move(b).finish();
}

// As an encoder has it: whole sequences, with each layer overwriting one cache, and a last layer
// that may have only a sequence's first query. Nothing is sampled.
Scenario encoder(int head_size) {
  constexpr int kHeads = 3;
  Sketch b;
  const int width = kHeads * head_size;
  for (const bool picked : {false, false, true}) {
    const Value x = b.input("qkv", 3 * width), queries = x.columns(0, width);
    const CacheId cache =
        b.write_cache(x.columns(width, width), x.columns(2 * width, width), kHeads);
    b.output(str("layer {}", cache),
             b.attend({.queries = picked ? b.pick_rows(queries) : queries,
                       .cache = cache,
                       .scale = 1.5F / std::sqrt(static_cast<float>(head_size)),
                       .causal = false}));
  }
  Scenario scenario{.program = std::move(b).finish(),
                    .schedule = {{{0, 1}, {1, 2}, {2, 1}}, {{3, 300}, {4, 33}}, {}, {{5, 64}}},
                    .arithmetic = Arithmetic::Attention,
                    .picks_first_rows = true};
  for (int i = 0; i < 24; ++i) scenario.schedule[2].push_back({6 + i, 1 + i * 7 % 37});
  share_one_cache(scenario.program);
  return scenario;
}

}  // namespace

void add_attention_cases(Cases& cases) {
  for (const int size : {32, 64}) {
    cases.push_back({str("attend_encoder_{}", size), 0, [size] { return encoder(size); }});
  }
  const auto add = [&](std::string_view name, int traits, const Shape& shape,
                       const Schedule& schedule = short_sequences()) {
    cases.push_back({str("attend_{}", name), traits, [=] {
                       Scenario scenario{attention_program(shape), schedule, Arithmetic::Attention};
                       if (shape.then && shape.then->scaling.fp8_inputs) {
                         scenario.arithmetic = Arithmetic::Fp8Product;
                       } else if (shape.then || shape.after_fp8) {
                         scenario.depth = 2;
                       }
                       if (shape.mask) scenario.edit_input = fill_mask;
                       if (shape.after_fp8)
                         scenario.edit_input = [](const InputRow& row) {
                           round_to_fp8(row.values);
                         };
                       if (shape.uneven)
                         scenario.edit_input = [=](const InputRow& row) { vary_sizes(shape, row); };
                       return scenario;
                     }});
  };
  constexpr int kThorough = kEveryKvType | kInvariance;
  add("plain", kThorough, {});
  add("window", kThorough, {.window = 37});
  add("window_of_1", 0, {.window = 1});
  add("window_in_full_cache", 0, {.window = 64, .cache_window = 0});
  add("softcap", kEveryKvType, {.softcap = 2});
  add("alibi", kEveryKvType, {.heads = 6, .kv_heads = 6, .slopes = true});
  add("sinks", kEveryKvType, {.heads = 8, .kv_heads = 1, .sinks = true});
  add("mask", kEveryKvType, {.mask = true});
  add("mask_picked", 0, {.mask = true, .picked = true});
  add("bidirectional", kEveryKvType, {.causal = false});
  add("bidirectional_variants", 0, {.window = 20, .slopes = true, .mask = true, .causal = false});
  add("all_variants", kThorough,
      {.window = 128, .softcap = 3, .slopes = true, .sinks = true, .rope_pairs = 32});
  add("rope", kEveryKvType, {.key_size = 128, .rope_pairs = 64});
  add("partial_rope", 0, {.key_size = 80, .rope_pairs = 10});
  add("norms", 0, {.norms = true});
  add("norms_and_rope", kThorough, {.key_size = 128, .rope_pairs = 64, .norms = true});
  add("keys_as_values", 0,
      {.heads = 2,
       .kv_heads = 1,
       .key_size = 256,
       .rope_pairs = 128,
       .norms = true,
       .keys_as_values = true});
  add("donor", kThorough, {.window = 50, .rope_pairs = 32, .norms = true, .donor = true});
  add("picked", kEveryKvType, {.rope_pairs = 32, .norms = true, .picked = true});

  for (const int group : {1, 4, 7, 16}) {
    add(str("group_{}", group), group == 7 ? kInvariance : 0,
        {.heads = group == 16 ? 16 : 2 * group, .kv_heads = group == 16 ? 1 : 2});
  }
  add("group_40", 0, {.heads = 40, .kv_heads = 1, .key_size = 32});
  for (const auto& [key_size, value_size] : {std::pair{16, 16},
                                             {25, 13},
                                             {40, 72},
                                             {96, 96},
                                             {192, 128},
                                             {256, 256},
                                             {300, 260},
                                             {512, 512}}) {
    const bool wide = key_size > 200;
    add(str("head_{}_{}", key_size, value_size),
        kEveryKvType | (wide ? kLarge : 0) | (key_size == 25 ? kInvariance : 0),
        {.heads = wide ? 2 : 6,
         .kv_heads = wide ? 1 : 3,
         .key_size = key_size,
         .value_size = value_size,
         .rope_pairs = key_size / 2});
  }
  add("many_sequences", kThorough, {.heads = 8, .rope_pairs = 32}, many_sequences());
  add("crowd", kLarge | kEveryKvType,
      {.heads = 12,
       .kv_heads = 4,
       .key_size = 128,
       .sinks = true,
       .rope_pairs = 64,
       .picked = true},
      crowd());
  add("crowd_window", kLarge | kEveryKvType,
      {.heads = 8, .kv_heads = 4, .window = 70, .rope_pairs = 32}, crowd());
  add("crowd_group_12", kLarge,
      {.heads = 24, .kv_heads = 2, .key_size = 256, .softcap = 3, .picked = true}, crowd());
  add("crowd_uneven", kLarge | kEveryKvType,
      {.heads = 20, .kv_heads = 2, .key_size = 256, .picked = true, .uneven = true}, crowd());
  Schedule every_step = short_sequences();
  every_step.push_back({{4, 400}});
  every_step.push_back({{4, 5, 5}});  // drafts, whose keys are split
  add("then_product", 0, {.then = Format::Q8_0}, every_step);
  for (const int size : {128, 256}) {
    add(str("then_fp8_{}", size), kLarge,
        {.heads = 2, .kv_heads = 1, .key_size = size, .then = kFp8WithInputs}, many_sequences());
    add(str("after_fp8_{}", size), kLarge,
        {.heads = 2,
         .kv_heads = 1,
         .key_size = size,
         .rope_pairs = 64,
         .norms = size == 256,
         .after_fp8 = true},
        {{{0, 290}, {1, 1}}, decodes(0, 260), decodes(0, 20)});
  }
  add("drafts", kLarge | kInvariance, {.heads = 7, .kv_heads = 1, .rope_pairs = 32}, drafts(1000));
  add("drafts_window", kLarge | kInvariance,
      {.heads = 7, .kv_heads = 1, .key_size = 256, .window = 450, .slopes = true, .picked = true},
      drafts(500));
  add("drafts_picked", kLarge | kThorough,
      {.heads = 8, .key_size = 128, .sinks = true, .picked = true}, drafts(1000));

  add("long", kLarge | kEveryKvType, {.heads = 2, .kv_heads = 1}, long_sequence(2100));
  add("long_head_128", kLarge | kInvariance,
      {.heads = 2, .kv_heads = 1, .key_size = 128, .rope_pairs = 64}, long_sequence(2100));
  add("long_window", kLarge | kInvariance,
      {.heads = 2, .kv_heads = 1, .window = 700, .softcap = 4, .sinks = true}, long_sequence(2300));
  add("long_window_head_256", kLarge | kInvariance,
      {.heads = 2, .kv_heads = 1, .key_size = 256, .window = 500}, long_sequence(900));
  add("long_alibi", kLarge, {.heads = 2, .key_size = 32, .slopes = true}, long_sequence(2050));
  // With queries only on picked rows, real head counts and far longer contexts stay cheap.
  add("long_picked", kLarge | kEveryKvType,
      {.heads = 8, .key_size = 128, .sinks = true, .picked = true}, long_sequence(4500));
  add("long_picked_head_512", kLarge, {.kv_heads = 1, .key_size = 512, .picked = true},
      long_sequence(2100));
  add("long_picked_group_16", kLarge | kInvariance, {.heads = 16, .kv_heads = 1, .picked = true},
      long_sequence(9000));
}

}  // namespace lanner::suite
