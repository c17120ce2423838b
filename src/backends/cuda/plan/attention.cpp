#include <algorithm>
#include <string>
#include <utility>

#include "backends/cuda/costs.h"
#include "backends/cuda/kernels/products/product.h"
#include "backends/cuda/plan/plan.h"
#include "base/sizes.h"

namespace lanner::cuda {
namespace {

int padded_size(const Cache& cache) {
  if (cache.is_latent) return kMaxHeadSize;
  return padded_head_size(std::max(cache.key_size, cache.value_size));
}

enum class Side : uint8_t { Keys, Values };

int64_t pool_page_bytes(const Cache& cache, KvType type, Side side) {
  if (cache.block_tokens > 1) {
    return side == Side::Keys ? round_up(4 * cache.key_size * kPageTokens / cache.block_tokens, 256)
                              : 0;
  }
  const int size = cache.is_latent && side == Side::Keys ? kLatentKeySize : padded_size(cache);
  return int64_t{cache.heads} * kPageTokens * size * element_bytes(type);
}

int64_t scales_page_bytes(const Cache& cache, KvType type) {
  return is_bytes(type) ? 4 * cache.heads * kPageTokens : 0;
}

// Until a step is known, a cache's `pages` is null and its group is kept beside it.
Heads for_step(Heads heads, const Frame& frame, Rows kind, int group) {
  heads.rows = frame.rows(kind).info;
  heads.cache.pages = frame.pages + group;
  return heads;
}

struct AttendStage {
  std::string row_name, tile_name, both_name;
  Attention attention;
  Rows kind;
  int group;
  float* partials;
  uint8_t* widened;  // room for so many pages
  int64_t most_widened;
  Operand unrounded;  // for kernels that cannot write the E4M3 form, if the result has it
  // An op has two stages, so that Halves can give its runs to another queue.
  bool is_second = false;

  void operator()(Queue& queue, const Frame& frame, int rows) const {
    if (is_second && !frame.is_half) return;
    const bool starts = !is_second, ends = is_second || !frame.is_half;
    Attention p = attention;
    p.sees_spans &= frame.has_spans;
    p.heads = for_step(p.heads, frame, kind, group);
    take_form(queue, rows, {&p.heads.queries, &p.heads.keys, &p.heads.values});
    p.out.operand = sized_for(p.out.operand, rows, false);
    const bool has_tiles = takes_all(frame) && frame.tile_count > 0;
    const Runs runs = takes_all(frame) && !frame.one_row_each ? frame.runs : Runs{.count = rows};
    const bool fast_tiles = has_hopper_tiles(queue.card(), p.heads.cache);
    const bool e4m3 = p.out.operand.scales && multiplies_e4m3(queue, rows);
    const bool batched = runs.count > 0 && suits_batch_attention(queue, {p, runs, frame.longest},
                                                                 has_tiles && fast_tiles);
    const bool rounds_apart =
        e4m3 && (p.out.floats.data || (has_tiles && !fast_tiles) || (runs.count > 0 && !batched));
    const Operand result = p.out.operand;
    if (rounds_apart) p.out.operand = sized_for(unrounded, rows, false);
    if (!e4m3) p.out.operand.scales = nullptr;
    if (!batched) p.heads.arrivals = nullptr;
    if (!has_tiles && !batched && !p.heads.queries.is_bf16 && runs.most_rows == 1 &&
        runs.of_prompts == 0)
      p.heads.ready_queries = nullptr;

    // Rows that see each other's keys need all of them written first.
    if (!frame.one_row_each || p.heads.ready_queries) {
      if (starts) launch_prepare_heads(queue, p.heads, rows);
      p.heads.keys = p.heads.values = {};
    }
    const RowAttention by_row{p, runs, frame.longest, partials};
    if (has_tiles && fast_tiles && batched && !frame.is_half) {
      launch_side_by_side(queue, frame, by_row, by_tile(queue, frame, p));
    } else {
      if (starts && has_tiles) {
        (fast_tiles ? launch_tile_attention_hopper : launch_tile_attention_portable)(
            queue, by_tile(queue, frame, p), work(queue, frame, true));
      }
      if (ends && runs.count > 0) {
        (batched ? launch_batch_attention : launch_row_attention)(queue, by_row,
                                                                  work(queue, frame, false));
      }
    }
    if (ends && rounds_apart) launch_round_to_e4m3(queue, p.out.operand, result, rows);
  }

  // First widens the pages, if many tiles would each have to. In a step with rounds, rows may move
  // on to further pages.
  TileAttention by_tile(Queue& queue, const Frame& frame, Attention p) const {
    KvCache& cache = p.heads.cache;
    const PageRange pages = frame.tiled_pages;
    const int64_t reads = frame.tiled_keys * p.heads.query_heads / cache.heads;
    if (frame.step->rounds == 0 && pages.count <= most_widened &&
        reads >= int64_t{kCosts.least_widened_reads} * pages.count * kPageTokens) {
      cache = launch_widen_pages(queue, cache, pages, widened);
    }
    return {p, frame.tiles, frame.tile_count};
  }

  // Decodes are bound by memory and tiles by the tensor cores, so each gets a share of the card.
  void launch_side_by_side(Queue& queue, const Frame& frame, RowAttention by_row,
                           TileAttention by_tile) const {
    const Work rows = work(queue, frame, false), tiles = work(queue, frame, true);
    const int all = queue.card().multiprocessors,
              jobs = frame.tile_count * attention.heads.query_heads;
    const double tile_seconds =
        tiles.operations / kCosts.shared.operations + jobs * kCosts.shared.tile_seconds;
    const int share =
        std::max(attention_share(queue.card(), rows.bytes, tile_seconds, 2), all - jobs);
    by_row.before_tiles = by_tile.after_rows = true;
    queue.use_multiprocessors(share);
    launch_batch_attention(
        queue, by_row,
        {both_name.c_str(), rows.bytes + tiles.bytes, rows.operations + tiles.operations});
    queue.use_multiprocessors(all - share);
    launch_tile_attention_hopper(queue, by_tile, {both_name.c_str()});
    queue.use_multiprocessors(all);
  }

  bool takes_all(const Frame& frame) const { return kind == Rows::All || frame.picks_all; }

  Work work(const Queue& queue, const Frame& frame, bool tiles) const {
    const KvCache& cache = attention.heads.cache;
    Work work{(tiles ? tile_name : row_name).c_str()};
    for (const StepSequence& sequence : frame.step->sequences) {
      if (takes_all(frame) && goes_in_tiles(sequence, queue.deterministic()) != tiles) continue;
      const double rows = takes_all(frame) ? sequence.rows : 1;
      const double end = sequence.position + sequence.rows;
      const double window = attention.window ? attention.window : end;
      const double keys = std::min(window, end - (attention.causal ? (rows - 1) / 2 : 0));
      const int size = cache.key_size + cache.value_size;
      work.bytes +=
          std::min(window + rows - 1, end) * cache.heads * size * element_bytes(cache.type);
      work.operations += 2 * rows * keys * attention.heads.query_heads * size;
    }
    return work;
  }
};

}  // namespace

int64_t page_bytes(const Cache& cache, KvType type) {
  return pool_page_bytes(cache, type, Side::Keys) + pool_page_bytes(cache, type, Side::Values) +
         2 * scales_page_bytes(cache, type);
}

void Plan::place_caches() {
  uint8_t* next = memory_.kv;
  for (const Cache& cache : program_.caches) {
    const int64_t pages = memory_.pages.empty() ? 0 : memory_.pages[cache.group];
    const auto place_pool = [&](Side side) {
      uint8_t* scales = next + pages * pool_page_bytes(cache, limits_.kv_type, side);
      strips.push_back({cache.group, next, pool_page_bytes(cache, limits_.kv_type, side)});
      strips.push_back({cache.group, scales, scales_page_bytes(cache, limits_.kv_type)});
      return KvPool{std::exchange(next, scales + pages * scales_page_bytes(cache, limits_.kv_type)),
                    reinterpret_cast<float*>(scales)};
    };
    caches_.push_back({.keys = place_pool(Side::Keys),
                       .values = place_pool(Side::Values),
                       .groups = static_cast<int>(program_.groups.size()),
                       .type = limits_.kv_type,
                       .heads = cache.heads,
                       .size = padded_size(cache),
                       .key_size = cache.key_size,
                       .value_size = cache.value_size,
                       .is_latent = cache.is_latent});
  }
}

RopeTable Plan::rope_table(const std::optional<RopeSpec>& spec) {
  if (!spec) return {};
  return {weights_.vector(spec->frequencies),
          static_cast<int>(program_.weights[spec->frequencies].cols), spec->factor, spec->has_axes};
}

void Plan::add(const Rope& op) {
  const Rotation planned{.in = scratch_.floats(op.in),
                         .out = scratch_.floats(op.out),
                         .width = op.in.width,
                         .head_size = op.head_size,
                         .rope = rope_table(op.spec)};
  const Rows kind = scratch_.rows_of(op.out);
  stages.push_back({kind, [=](Queue& queue, const Frame& frame, int rows) {
                      Rotation rotation = planned;
                      rotation.rows = frame.rows(kind).info;
                      launch_rotation(queue, rotation, rows);
                    }});
}

void Plan::add(const KvWrite& op) {
  const Heads heads{.keys = scratch_.floats(op.keys),
                    .values = scratch_.floats(op.values),
                    .cache = caches_[op.cache]};
  const Rows kind = scratch_.rows_of(op.keys);
  const int group = program_.caches[op.cache].group;
  stages.push_back({kind, [=](Queue& queue, const Frame& frame, int rows) {
                      launch_prepare_heads(queue, for_step(heads, frame, kind, group), rows);
                    }});
}

void Plan::add(const PrepareAttention& op) { prepare_ = &op; }

void Plan::add(const Attend& op) {
  const KvCache& cache = caches_[op.cache];
  const Rows kind = scratch_.rows_of(op.out);
  const PrepareAttention* prepare = std::exchange(prepare_, nullptr);
  Heads heads{.queries = scratch_.floats(prepare ? prepare->queries : op.queries),
              .query_heads = op.heads,
              .cache = cache};
  if (prepare) {
    heads.query_norm = scratch_.norm(prepare->query_norm);
    heads.key_norm = scratch_.norm(prepare->key_norm);
    heads.value_norm = scratch_.norm(prepare->value_norm);
    heads.rope = rope_table(prepare->rope);
    if (prepare->write) {
      heads.keys = scratch_.floats(prepare->write->keys);
      heads.values = scratch_.floats(prepare->write->values);
    }
  }
  const int64_t rows = kind == Rows::All ? limits_.rows : limits_.outputs;
  heads.ready_queries = scratch_.temporary<uint16_t>(rows * op.heads * cache.padded_key_size());

  const bool gathers = op.value_queries || op.blocks;
  const bool whole_blocks = cache.value_size == cache.size && cache.size % kE4m3Columns == 0;
  const Target out = whole_blocks && !gathers
                         ? scratch_.target(op.out, Scratch::Writes::PlainOperand, true)
                     : cache.value_size % 2 == 0 ? plain_target(op.out)
                                                 : Target{scratch_.floats(op.out)};
  if (gathers) {
    return add_gathered(op, {.heads = heads, .scale = op.scale, .causal = true, .out = out});
  }
  heads.arrivals = scratch_.temporary<unsigned>(kMostArrivals);
  const Operand unrounded = out.operand.scales
                                ? scratch_.temporary_operand(op.out.width, static_cast<int>(rows))
                                : Operand{};
  const std::string shape =
      op.window ? str("{}, window {}", cache.key_size, op.window) : str("{}", cache.key_size);
  const bool may_widen =
      is_bytes(cache.type) && op.window == 0 && has_hopper_tiles(memory_.card, cache);
  const int64_t most_widened = may_widen ? 8 * rows / kPageTokens : 0;
  AttendStage stage{
      .row_name = "attention by row, heads of " + shape,
      .tile_name = "attention by tile, heads of " + shape,
      .both_name = "attention by row and tile, heads of " + shape,
      .attention = {.heads = heads,
                    .scale = op.scale,
                    .softcap = op.softcap,
                    .window = op.window,
                    .causal = op.causal,
                    .sees_spans = op.sees_spans,
                    .slopes = weights_.vector(op.slopes),
                    .sinks = weights_.vector(op.sinks),
                    .mask = scratch_.floats(op.mask),
                    .out = out},
      .kind = kind,
      .group = program_.caches[op.cache].group,
      .partials = scratch_.temporary<float>(partial_floats(op.heads, cache.size)),
      .widened = scratch_.temporary<uint8_t>(most_widened * widened_page_bytes(cache)),
      .most_widened = most_widened,
      .unrounded = unrounded};
  stages.push_back({kind, stage});
  stage.is_second = true;
  stages.push_back({kind, std::move(stage), op.window == 0});
}

}  // namespace lanner::cuda
