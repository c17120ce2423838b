#include <algorithm>
#include <bit>
#include <numeric>

#include "backends/vulkan/costs.h"
#include "backends/vulkan/ops/products.h"
#include "base/sizes.h"

namespace lanner::vulkan {
namespace {

constexpr uint32_t kSplitKeys = 256;
// Rows whose splits would need more than this go in several dispatches.
constexpr int64_t kMostPartialBytes = 64 << 20;
constexpr uint32_t kPlainTileRows = 64, kTileSubgroups = 8;
constexpr uint32_t kRunRows = 16;      // of a sequence
constexpr uint32_t kTileValues = 128;  // of a head, in one workgroup
// Emulated matrices get short tiles. Wider heads, which would take a minute to compile, get the
// plain shader, whose tiles have as many rows.
constexpr uint32_t kWidestEmulatedHead = 128;

// Tiles score every key, and rows only those of their blocks, but at a far lower rate.
constexpr uint32_t kMostKeysForAChosenOne = 16;

uint32_t splits_of(const Attend& op, uint32_t longest) {
  if (op.blocks) longest = std::min<uint32_t>(longest, op.blocks->most_keys());
  const bool windowed = op.window != 0 && op.causal && !op.sees_spans;
  return ceil_div(windowed ? std::min<uint32_t>(longest, op.window) : longest, kSplitKeys);
}

// A run's keys are few for a whole device, so it cuts them finer.
uint32_t run_splits_of(const Attend& op, uint32_t longest) {
  const uint32_t splits = splits_of(op, longest);
  return std::max(splits, std::min(4 * splits, 16U));
}

int64_t partial_bytes(const Program& program, const Attend& op, uint32_t splits) {
  return int64_t{4} * op.heads * splits * (round_up(program.caches[op.cache].value_size, 8) + 4);
}

Kernel cache_kernel(const Pass& pass, std::string_view shader, uint32_t threads, uint32_t key_size,
                    uint32_t value_size, std::initializer_list<uint32_t> more = {}) {
  Kernel kernel{shader, threads, {pass.cache.shader_type(), key_size, value_size}};
  kernel.constants.insert(kernel.constants.end(), more);
  return kernel;
}

// An estimate, which is exact for one sequence with no window.
Work work_of(const Pass& pass, const Attend& op, std::string_view name, double loads, double rows) {
  const Cache& cache = pass.program.caches[op.cache];
  const double keys =
      op.window != 0 ? std::min<double>(op.window, pass.frame.mean_keys) : pass.frame.mean_keys;
  return {name, loads * keys * static_cast<double>(pass.cache.token_bytes(cache)),
          2 * rows * keys * op.heads * (cache.key_size + cache.value_size), true};
}

// The keys that attend_plain holds at once: with their values, they fit in 28 KiB as floats.
uint32_t plain_run_keys(const Cache& cache) { return cache.key_size > 256 ? 8 : 16; }

// How attend_rows shares a row among a workgroup, which fixes the order of its sums.
struct RowSharing {
  uint32_t threads, heads, slices, run_keys;

  // If `spread`, each head gets a workgroup.
  RowSharing(const Pass& pass, const Attend& op, bool spread = false)
      : threads(std::min(pass.abilities.large_workgroup, 512U)) {
    const Cache& cache = pass.program.caches[op.cache];
    const uint32_t pieces = ceil_div(cache.value_size, 8), group = op.heads / cache.heads;
    // The queries lie in shared memory.
    const uint32_t fitting = cache.is_latent ? 2304U / (round_up(cache.key_size, 8) + 8 * pieces)
                                             : 2048U / round_up(cache.key_size, 8);
    heads = std::min({group, spread ? 1U : 8U, threads / pieces, fitting});
    while (group % heads != 0) --heads;
    slices = std::min(16U, std::bit_floor(threads / (heads * pieces)));
    run_keys = threads / 4 / slices;
    if (pass.deterministic) run_keys = std::min(run_keys, plain_run_keys(cache));
  }
};

Kernel row_kernel(const Pass& pass, const Attend& op, const RowSharing& sharing, bool merging) {
  const Cache& cache = pass.program.caches[op.cache];
  // attend_plain meets the splits one after another.
  const uint32_t slices = merging && pass.deterministic ? 1 : sharing.slices;
  return cache_kernel(pass, "attend_rows", sharing.threads, cache.key_size, cache.value_size,
                      {sharing.heads, slices, merging, sharing.run_keys, cache.is_latent,
                       op.blocks ? op.blocks->list.width : 0U, op.blocks ? op.blocks->tokens : 1U});
}

void merge_splits(const Pass& pass, const Attend& op, const AttendArguments& arguments,
                  uint32_t rows) {
  if (arguments.splits == 1) return;
  const RowSharing sharing(pass, op,
                           !pass.deterministic && rows * op.heads <= pass.abilities.cores);
  pass.commands.dispatch(row_kernel(pass, op, sharing, true), {rows, op.heads / sharing.heads},
                         arguments, {"attend: merge"});
}

void attend_rows(const Pass& pass, const Attend& op, AttendArguments arguments,
                 const RowSet& rows) {
  Grid grid{rows.count, op.heads / RowSharing(pass, op).heads};
  const bool fills_device = grid.x * grid.y >= kCosts.unsplit_workgroups * pass.abilities.cores;
  const bool unsplit =
      (fills_device || pass.frame.longest <= kCosts.unsplit_keys) && !pass.deterministic;
  arguments.splits = unsplit ? 1 : splits_of(op, pass.frame.longest);
  arguments.split_keys = arguments.splits == 1 ? pass.frame.longest : kSplitKeys;
  // Heads that share their keys read them once, but that is no gain while most cores idle.
  const RowSharing sharing(
      pass, op,
      !pass.deterministic && rows.count * op.heads * arguments.splits <= 2 * pass.abilities.cores);
  grid.y = op.heads / sharing.heads;
  const int64_t at_once =
      arguments.splits == 1
          ? rows.count
          : std::max<int64_t>(
                1, kMostPartialBytes / partial_bytes(pass.program, op, arguments.splits));
  for (uint32_t done = 0; done < rows.count; done += grid.x) {
    grid.x = std::min<int64_t>(at_once, rows.count - done);
    arguments.work = rows.infos + sizeof(uint) * done;
    pass.commands.dispatch(row_kernel(pass, op, sharing, false), {grid.x, grid.y, arguments.splits},
                           arguments, work_of(pass, op, "attend: rows", grid.x, grid.x));
    merge_splits(pass, op, arguments, grid.x);
  }
}

bool attends_cooperatively(const Abilities& abilities, bool deterministic) {
  return abilities.fragment != 0 && !deterministic;
}

bool attends_cooperatively(const Pass& pass, const Attend& op) {
  const Cache& cache = pass.program.caches[op.cache];
  const uint32_t key_size = cache.key_size;
  return attends_cooperatively(pass.abilities, pass.deterministic) && !cache.is_latent &&
         (pass.abilities.fragment != kEmulatedFragment || key_size <= kWidestEmulatedHead);
}

Kernel cooperative_tile_kernel(const Pass& pass, const Attend& op, uint32_t heads = 1,
                               uint32_t subgroups = kTileSubgroups) {
  const Cache& cache = pass.program.caches[op.cache];
  const uint32_t fragment = pass.abilities.fragment, value_size = cache.value_size;
  const uint32_t threads = subgroups * pass.abilities.lanes;
  const uint32_t own_values = std::min(kTileValues, round_up(value_size, fragment));
  const int widest = std::max<int>(cache.key_size, own_values);
  uint32_t tile_keys = widest > 256 ? 16 : widest > 64 ? 32 : 64;
  if (fragment == kEmulatedFragment) tile_keys = widest > 32 ? 8 : 16;
  const bool adjusts = op.softcap != 0 || op.slopes || op.mask;
  return cache_kernel(pass, "attend_tiles.COOPERATIVE", threads, cache.key_size, value_size,
                      {fragment, tile_keys, own_values, adjusts, heads,
                       op.blocks ? op.blocks->list.width : 0U, op.blocks ? op.blocks->tokens : 1U});
}

// The heads in a workgroup of attend_plain: as many as its registers hold, if that idles no core.
uint32_t plain_tile_heads(const Pass& pass, const Attend& op) {
  const Cache& cache = pass.program.caches[op.cache];
  if (pass.deterministic) return 1;
  const uint32_t fitting = 256 / std::max({cache.key_size, cache.value_size, 64});
  const uint32_t filling = op.heads * pass.frame.tiles.count / pass.abilities.cores;
  uint32_t heads = std::max(std::min({fitting, filling, pass.abilities.emulated ? 2U : 4U}), 1U);
  while (op.heads / cache.heads % heads != 0) --heads;
  return heads;
}

Kernel plain_tile_kernel(const Pass& pass, const Attend& op, uint32_t heads) {
  const Cache& cache = pass.program.caches[op.cache];
  const RowSharing mirrored(pass, op);
  const bool mirrors = pass.deterministic;
  const uint32_t own_pieces = ceil_div(std::min<uint32_t>(kTileValues, cache.value_size), 8);
  return cache_kernel(pass, "attend_plain", 4 * kPlainTileRows, cache.key_size, cache.value_size,
                      {mirrors ? mirrored.run_keys : plain_run_keys(cache), own_pieces, mirrors,
                       mirrors ? mirrored.slices : 1, heads});
}

void attend_tiles(const Pass& pass, const Attend& op, AttendArguments arguments) {
  const Frame& frame = pass.frame;
  const uint32_t value_size = pass.program.caches[op.cache].value_size;
  arguments.work = frame.tiles.infos;
  arguments.split_keys = kSplitKeys;
  arguments.splits = 1;
  const bool cooperative = attends_cooperatively(pass, op);
  const uint32_t heads = cooperative ? 1 : plain_tile_heads(pass, op);
  pass.commands.dispatch(
      cooperative ? cooperative_tile_kernel(pass, op) : plain_tile_kernel(pass, op, heads),
      {arguments.heads / heads, frame.tiles.count, ceil_div(value_size, kTileValues)}, arguments,
      work_of(pass, op, "attend: tiles", 1, frame.all.count - frame.lone.count));
}

// Whether the rows that are in no tile are faster as runs than one by one.
bool suits_runs(const Pass& pass, const Attend& op) {
  const Frame& frame = pass.frame;
  if (op.blocks) return false;
  if (frame.runs.count < frame.lone.count) {
    // A few drafts on a short context need no merge if each head of each row has a workgroup.
    return frame.longest > kCosts.unsplit_keys ||
           frame.lone.count * op.heads > 2 * pass.abilities.cores;
  }
  // attend_rows is bound by arithmetic when many sequences decode and many heads share their keys.
  const Cache& cache = pass.program.caches[op.cache];
  return frame.lone.count >= kCosts.crowded_rows && op.heads >= 4 * cache.heads &&
         cache.value_size <= static_cast<int>(kTileValues);
}

void attend_runs(const Pass& pass, const Attend& op, AttendArguments arguments) {
  const Frame& frame = pass.frame;
  const Cache& cache = pass.program.caches[op.cache];
  const uint32_t group = op.heads / cache.heads;
  // Single rows need few subgroups, which leaves room for more workgroups on a core.
  const bool single = frame.runs.count == frame.lone.count && !pass.abilities.emulated;
  const uint32_t subgroups = single ? kCosts.crowded_subgroups : kTileSubgroups;
  uint32_t heads = std::min(group, subgroups * pass.abilities.fragment / (single ? 1 : kRunRows));
  while (group % heads != 0) --heads;
  Grid grid{op.heads / heads, frame.runs.count, ceil_div<uint32_t>(cache.value_size, kTileValues)};
  const uint32_t room = kMostPartialBytes / (frame.lone.count * partial_bytes(pass.program, op, 1));
  const uint32_t wanted =
      pass.abilities.cores * kTileSubgroups / subgroups / (grid.x * grid.y * grid.z);
  arguments.splits = std::max(1U, std::min({wanted, room, run_splits_of(op, frame.longest)}));
  arguments.split_keys = kEvenSplits;
  arguments.work = frame.runs.infos;
  grid.x *= arguments.splits;
  pass.commands.dispatch(cooperative_tile_kernel(pass, op, heads, subgroups), grid, arguments,
                         work_of(pass, op, "attend: runs", frame.runs.count, frame.lone.count));
  arguments.work = frame.lone.infos;
  merge_splits(pass, op, arguments, frame.lone.count);
}

void prepare_heads(const Pass& pass, const PrepareAttention& op, bool has_queries) {
  const auto heads = [&](Value value, const std::optional<NormSpec>& norm) {
    return HeadArguments{pass.address(value), norm ? pass.weights.floats(norm->gain) : 0,
                         pass.stride(value), epsilon_of(norm)};
  };
  const RowSet& rows = pass.rows(op.queries);
  PrepareArguments arguments{.rows = rows.infos};
  uint32_t value_size = op.head_size;
  if (has_queries) {
    arguments.queries = heads(op.queries, op.query_norm);
    arguments.result = pass.address(op.out);
    arguments.query_heads = op.queries.width / op.head_size;
  }
  if (op.write) {
    arguments.keys = heads(op.write->keys, op.key_norm);
    arguments.values = heads(op.write->values, op.value_norm);
    arguments.kv_heads = pass.program.caches[op.write->cache].heads;
    arguments.cache = pass.cache.arguments(op.write->cache);
    value_size = pass.program.caches[op.write->cache].value_size;
  }
  if (op.rope) {
    arguments.frequencies = pass.weights.floats(op.rope->frequencies);
    arguments.pairs = pass.program.weights[op.rope->frequencies].cols;
    arguments.factor = op.rope->factor;
  }
  const uint32_t pieces = ceil_div(std::max<uint32_t>(op.head_size, value_size), 8);
  const uint32_t all_heads = arguments.query_heads + 2 * arguments.kv_heads;
  // A workgroup for each head would be bound by starting them.
  const uint32_t team = round_up(pieces, pass.abilities.lanes);
  const uint32_t teams = team == pass.abilities.lanes ? std::gcd(all_heads, 4U) : 1;
  pass.commands.dispatch(cache_kernel(pass, "prepare_heads", teams * team, op.head_size, value_size,
                                      {op.rope && op.rope->has_axes, teams}),
                         {rows.count, all_heads / teams}, arguments,
                         {"prepare heads", 8.0 * rows.count * all_heads * op.head_size});
}

}  // namespace

Tiling attention_tiling(const Abilities& abilities, bool deterministic) {
  if (!attends_cooperatively(abilities, deterministic))
    return {kPlainTileRows, kCosts.rows_attended_alone};
  return {static_cast<int>(kTileSubgroups * abilities.fragment), kRunRows};
}

// Staging needs a row's largest magnitude, unless a cache in f16 bounds it.
Staging staging_after(const Pass& pass, const Attend& op) {
  const auto* next = neighbour<Linear>(pass.program, op, 1);
  const bool fits = op.out.width % kStepColumns == 0 && op.out.width / op.heads % 4 == 0;
  if (!next || next->in != op.out || next->norm || !fits || pass.cache.shader_type() != kKvF16 ||
      !attends_cooperatively(pass, op)) {
    return Staging::None;
  }
  return staging_of(pass, *next);
}

int64_t workspace_bytes(const Program& program, const Attend& op, int64_t rows, int context) {
  const int64_t each =
      partial_bytes(program, op, run_splits_of(op, std::bit_ceil<uint32_t>(context)));
  return rows * (2 * op.out.width + 16) + std::max(each, std::min(rows * each, kMostPartialBytes));
}

void record(const Pass& pass, const Rope& op) {
  prepare_heads(pass, {.queries = op.in, .head_size = op.head_size, .rope = op.spec, .out = op.out},
                true);
}

void record(const Pass& pass, const KvWrite& op) {
  prepare_heads(
      pass, {.queries = op.keys, .head_size = pass.program.caches[op.cache].key_size, .write = op},
      false);
}

void record(const Pass& pass, const PrepareAttention& op) { prepare_heads(pass, op, true); }

void record(const Pass& pass, const Attend& planned) {
  Attend op = planned;
  op.sees_spans &= op.causal && pass.frame.has_spans;
  const std::optional<Value> extra = op.blocks ? op.blocks->list : op.value_queries;
  const Staging staging = staging_after(pass, planned);
  const AttendArguments arguments{
      .queries = pass.address(op.queries),
      .mask = pass.address(extra ? extra : op.mask),
      .slopes = pass.weights.floats(op.slopes),
      .sinks = pass.weights.floats(op.sinks),
      .result = pass.address(op.out),
      .rows = pass.rows(op.out).infos,
      .workspace = pass.workspace,
      .query_stride = pass.stride(op.queries),
      .mask_stride = pass.stride(extra ? extra : op.mask),
      .mask_width = static_cast<uint>(op.mask ? op.mask->width : 0),
      .heads = static_cast<uint>(op.heads),
      .kv_heads = static_cast<uint>(pass.program.caches[op.cache].heads),
      .window = static_cast<uint>(op.window),
      .causal = op.sees_spans ? kCausalButForSpans : uint{op.causal},
      .staged_rows = staging == Staging::None ? 0 : pass.rows(op.out).count,
      .for_direct = staging == Staging::ForDirect,
      .scale = op.scale,
      .softcap = op.softcap,
      .cache = pass.cache.arguments(op.cache)};
  const Frame& frame = pass.frame;
  // attend_plain takes neither a latent nor blocks, and attend_tiles only the latter.
  const bool is_sparse =
      op.blocks && frame.longest > kMostKeysForAChosenOne * op.blocks->most_keys();
  const bool has_no_tiles = extra && (is_sparse || !attends_cooperatively(pass, op));
  // In a window, each row's sums start at a key of its own, so no tile could mirror them.
  if (has_no_tiles || (pass.kind(op.out) == Rows::Picked && !frame.picks_all) ||
      (pass.deterministic && op.window != 0)) {
    return attend_rows(pass, op, arguments, {pass.rows(op.out).count, frame.indices});
  }
  if (frame.tiles.count != 0) attend_tiles(pass, op, arguments);
  if (frame.lone.count == 0) return;
  if (frame.tiles.count != 0) pass.commands.overlap();
  if (suits_runs(pass, op) && attends_cooperatively(pass, op)) {
    attend_runs(pass, op, arguments);
  } else {
    attend_rows(pass, op, arguments, frame.lone);
  }
}

}  // namespace lanner::vulkan
