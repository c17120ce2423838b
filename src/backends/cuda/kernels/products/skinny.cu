// The product for decode. Reads each weight once, and is bound by that and by its own start and
// end.
//
// Where it can, the whole grid runs at once, one block on each multiprocessor with an equal share
// of the tiles, so that all finish together. A block's warps form teams: a team takes one or two
// tiles, and each of its warps a segment of the columns. They fetch weights before their inputs
// exist. The segments' sums are added in order, so a row's bits depend only on the number of
// segments.
//
// Bulk copies and prefetching to L2 make it slower: at 4 bits it is bound by the instructions that
// it issues, not by memory.
//
// To mix experts, a team's warps divide among a row's experts too. Each weighs its own sums, so
// adding them up also combines the experts, which saves a kernel. For one row with an adapter, one
// more warp works out what that adds, while the others multiply.

#include <optional>
#include <type_traits>

#include "backends/cuda/kernels/adapted_row.cuh"
#include "backends/cuda/kernels/products/segment_sums.cuh"
#include "backends/cuda/kernels/products/skinny_ring.cuh"
#include "backends/cuda/kernels/routing.cuh"

namespace lanner::cuda {
namespace {

constexpr int kMaxWarps = kMaxSegments;

struct Division {
  int team_tiles, teams, segments;
  int ring_bytes;
  int experts = 1;  // that a team mixes, each in `segments` of its own

  constexpr int tiles() const { return team_tiles * teams; }
  constexpr int team_warps() const { return experts * segments; }
  constexpr int warps() const { return teams * team_warps(); }
};

struct Skinny {
  Product product;
  Division division;
  int blocks_for_rows;  // for one tile of rows
};

struct AdaptedSkinny : Skinny {
  Adapters adapters;
  int sharers;  // blocks that should all run at once
  // Where what the adapter adds lies in dynamic shared memory. Static memory would come on top of
  // the halves that two kernels take of a multiprocessor.
  int added_at;

  LANNER_DEVICE float2* added(uint8_t* memory) const {
    return reinterpret_cast<float2*>(memory + added_at);
  }
};

LANNER_DEVICE RowTile find_plain_rows(const Product& p, int index) {
  return {0, index * p.tile_rows, min(p.tile_rows, p.rows - index * p.tile_rows)};
}

// A block's rows, with the expert of one of its warps. If experts are mixed, that is the expert of
// this rank, and `weight` becomes its weight.
LANNER_DEVICE RowTile find_expert_rows(const Product& p, int index, bool mixes, int rank,
                                       float& weight) {
  if (index >= (p.order.tiles ? __ldcg(p.order.tile_count) : p.rows)) return {};
  if (p.order.tiles) {
    const ExpertTile* tile = p.order.tiles + index;
    return {__ldcg(&tile->expert), __ldcg(&tile->first_slot), __ldcg(&tile->slots)};
  }
  const Routing& routing = p.routing;
  const int row = mixes ? index : index / routing.per_row();
  if (!mixes) rank = index % routing.per_row();
  const int needed = mixes ? routing.chosen : rank < routing.chosen ? rank + 1 : 0;
  const Choice choice = choose_experts(routing, row, needed);
  const int expert = __shfl_sync(kAllLanes, expert_place(routing, choice), rank);
  if (mixes) weight = __shfl_sync(kAllLanes, expert_weight(routing, row, choice), rank);
  return {expert, index, mixes || expert >= 0 ? 1 : 0};
}

template <int Tiles, int Rows, bool General, bool TakesExperts = true, class Arguments = Skinny>
__global__ void __maxnreg__(Rows > 8 || (General && Rows > 1) ? 96 : 64)
    skinny_kernel(const __grid_constant__ Arguments arguments, Stamp stamp) {
  constexpr bool kAdapted = std::is_same_v<Arguments, AdaptedSkinny>;
  constexpr int kGroups = ceil_div(Rows, 8);
  extern __shared__ __align__(128) uint8_t rings[];
  constexpr bool kCanMix = TakesExperts && Rows == 1;
  // Registers are at their cap, and spills around the loop cost an expert model's step 5%. So the
  // experts' weights wait here. Check `ptxas -v` after a change.
  __shared__ float factors[kSkinnyRows], expert_weights[kMaxWarps];

  const Product& p = arguments.product;
  const Division& division = arguments.division;
  uint8_t* grids = rings + division.warps() * division.ring_bytes;
  if constexpr (General) {
    copy_grids(p, grids);
    __syncthreads();
  }
  const bool plain = !TakesExperts || p.kind == Product::Kind::Plain;
  const bool mixes = kCanMix && p.kind == Product::Kind::ExpertsMixed;
  // The choice of experts is an input. The next kernel starts only once it is known, and so can use
  // it to fetch its own weights early.
  const bool waits_first = TakesExperts && p.kind == Product::Kind::ExpertsIn;
  if (waits_first) wait_for_inputs(stamp);
  let_next_kernel_start();

  const int warp = warp_id(), segment = warp % division.segments;
  const int rank = mixes ? warp / division.segments % division.experts : 0;
  const int team_warps = kCanMix ? division.team_warps() : division.segments;
  const int row_tile = blockIdx.x / arguments.blocks_for_rows;
  RowTile rows = plain ? find_plain_rows(p, row_tile)
                       : find_expert_rows(p, row_tile, mixes, rank, expert_weights[warp]);
  // An idle block keeps its place; see Grid::one_each.
  if (rows.count <= 0) return wait_for_inputs(stamp);
  int first_tile = blockIdx.x % arguments.blocks_for_rows * division.tiles();
  const Matrix& part =
      plain ? p.find_part(first_tile, division.tiles()) : p.find_expert(rows.expert);
  if constexpr (kAdapted) {
    if (warp == division.warps()) {
      AdaptedRow(p, arguments.adapters)
          .run(part, first_tile, division.tiles(), arguments.sharers, arguments.added(rings));
      return __syncthreads();
    }
  }

  const int tile = first_tile + warp / team_warps * Tiles;
  const int first_chunk = p.segment_start(segment, division.segments);
  const int chunks = tile < part.tiles && (!kCanMix || rows.expert >= 0)
                         ? p.segment_start(segment + 1, division.segments) - first_chunk
                         : 0;
  const int only_row = Rows > 1 || plain ? rows.first
                       : mixes           ? rows.first * division.experts + rank
                                         : rows.input_row(p, 0);
  const auto input_row = [&](int i) { return Rows == 1 ? only_row : rows.input_row(p, i); };
  uint8_t* memory = rings + warp * division.ring_bytes;
  OutputPair output(p, part, rows, first_tile, division.tiles(), threadIdx.x);
  float sums[Tiles][kGroups][4] = {};
  // Each mixed expert has a bias of its own, which is weighed with its sums.
  if (mixes && part.bias && chunks > 0 && segment == 0) {
    const float* bias =
        part.bias + (rows.expert * part.tiles + tile) * kTileRows + lane_id() / 4 * 2;
    sums[0][0][0] = bias[0] / part.packing.sum_factor,
    sums[0][0][2] = bias[1] / part.packing.sum_factor;
  }
  constexpr Loops kLoops = !General   ? Loops::Tuned
                           : Rows > 1 ? Loops::General
                                      : Loops::GeneralAndFixed;
  with_reader<kLoops>(part.packing, [&](auto tag) {
    Ring<typename decltype(tag)::type, Tiles, Rows> ring(
        memory, part, {rows.expert, tile, first_chunk, chunks, p.chunks()},
        reinterpret_cast<const uint32_t*>(grids + p.grid_at(part)));
    ring.find_inputs(p.in, first_chunk, rows.count, input_row);
    if (!waits_first) {
      ring.fetch_early();
      wait_for_inputs(stamp);
    }
    ring.start(!waits_first);
    output.fetch_inputs(p, rows);
    if (p.in.squares) {
      for (int i = division.warps() - 1 - warp; i < rows.count; i += division.warps()) {
        const float factor = find_factor(p.in, input_row(i));
        if (lane_id() == 0) factors[i] = factor;
      }
    }
    ring.multiply(sums);
  });

  const float scale = part.packing.sum_factor * (mixes ? expert_weights[warp] : 1);
#pragma unroll
  for (int i = 0; i < Tiles * kGroups * 2; ++i) {
    const int own = i / (2 * kGroups), group = i / 2 % kGroups;
    const int row = group * 8 + lane_id() % 4 * 2 + i % 2;
    if (row >= Rows) continue;
    reinterpret_cast<float2*>(memory)[(own * Rows + row) * 8 + lane_id() / 4] = {
        sums[own][group][i % 2] * scale, sums[own][group][i % 2 + 2] * scale};
  }
  __syncthreads();
  // Each ring now holds its warp's sums, as [tile][row][16].
  const auto sum_of = [&](int segment, int tile, int row, int column) {
    const uint8_t* ring = rings + (tile / Tiles * team_warps + segment) * division.ring_bytes;
    const int pair = column / 2 % 8;
    const float2 sum =
        reinterpret_cast<const float2*>(ring)[(tile % Tiles * Rows + row) * 8 + pair];
    if constexpr (kAdapted) {
      if (segment == 0) {
        const float2 added = arguments.added(rings)[tile * 8 + pair];
        return float2{sum.x + added.x, sum.y + added.y};
      }
    }
    return sum;
  };
#pragma unroll 1
  for (int index = threadIdx.x;;) {
    output.finish(p, part, rows, team_warps, sum_of, [&](int row) { return factors[row]; });
    if ((index += blockDim.x) >= 8 * division.tiles() * rows.count) break;
    output = {p, part, rows, first_tile, division.tiles(), index};
    output.fetch_inputs(p, rows);
  }
}

auto kernel_for(const Product& p, int team_tiles) {
  const int rows = p.tile_rows;
  if (p.is_general()) {
    return rows == 1  ? skinny_kernel<1, 1, true>
           : rows > 8 ? skinny_kernel<2, kSkinnyRows, true>
                      : skinny_kernel<2, 8, true>;
  }
  // The code for experts slows a product by 2%, but a second variant in a layer costs more.
  if (rows == 1) {
    return p.among_experts ? skinny_kernel<1, 1, false> : skinny_kernel<1, 1, false, false>;
  }
  if (rows > 8) return skinny_kernel<2, kSkinnyRows, false>;
  return team_tiles == 1 ? skinny_kernel<1, 8, false> : skinny_kernel<2, 8, false>;
}

int ring_bytes(const Product& p, int tiles, int rows) {
  int most = 0;
  for (const Matrix& part : p.matrices()) {
    const bool long_stages = rows == 1 && (p.is_general() ? part.packing.codes >= Codes::Iq2Xxs
                                                          : part.packing.layout == Layout::Table4);
    const RingShape shape =
        ring_shape(part.packing.chunk_bytes, tiles, rows, p.is_general(), long_stages);
    most = std::max(most, shape.stage_bytes * shape.stages);
  }
  return most;
}

// Two kernels share a Hopper multiprocessor: one runs while the next fetches weights.
int shared_room(const Card& card) {
  return card.hopper ? under_half_of_shared(card) : card.shared_bytes - 2048;
}

int most_warps(const Card& card, const Product& p, int ring_bytes) {
  return std::min(kMaxWarps, (shared_room(card) - p.grid_bytes()) / ring_bytes);
}

Division divide_to_mix(const Card& card, const Product& p) {
  const int ring = ring_bytes(p, 1, 1), experts = p.routing.per_row();
  const int room = most_warps(card, p, ring) / experts;
  for (int teams = 1; teams <= room; ++teams) {
    if (p.blocks(teams) * p.rows > card.multiprocessors) continue;
    return {1, teams, std::min(room / teams, p.most_segments()), ring, experts};
  }
  return {1, 1, std::clamp(p.chunks() / 16, 1, room), ring, experts};
}

// With at most one block on each multiprocessor, if that is enough.
std::optional<Division> divide_once(const Card& card, const Product& p, int team_tiles,
                                    int segments) {
  // So that the same segments fit for any number of rows.
  const int room = card.shared_bytes - 2048 - p.grid_bytes();
  const int most_segments = std::min(p.most_segments(), room / ring_bytes(p, 2, kSkinnyRows));
  const int ring = ring_bytes(p, team_tiles, p.tile_rows), warps = most_warps(card, p, ring);
  for (int teams = 1; teams * std::max(segments, 1) <= warps; ++teams) {
    if (p.blocks(teams * team_tiles) * p.row_tiles() > card.multiprocessors) continue;
    return Division{team_tiles, teams, segments ? segments : std::min(warps / teams, most_segments),
                    ring};
  }
  return std::nullopt;
}

// With more than a card's worth of work, small blocks come and go. Long rows are cut further if
// there would be too few blocks to even out.
Division divide_finely(const Card& card, const Product& p, int segments) {
  const int tiles = p.tile_rows == 1 ? 1 : 2;
  if (segments == 0) {
    const bool few = p.blocks(2 * tiles) * p.row_tiles() < 16 * card.multiprocessors;
    segments = few && p.chunks() >= 32 ? 4 : std::clamp(p.chunks() / 16, 1, 4);
  }
  const int ring = ring_bytes(p, tiles, p.tile_rows);
  // Teams share their inputs through L1, which counts once there are several rows of them.
  const bool shares = p.kind == Product::Kind::Plain && p.tile_rows == 8 && !p.is_general() &&
                      segments == 4 && most_warps(card, p, ring) >= 12;
  return {tiles, shares ? 3 : std::max(1, 4 / segments), segments, ring};
}

// `segments` is 0 if any number will do.
Division divide(const Card& card, const Product& p, int segments) {
  if (p.kind == Product::Kind::ExpertsMixed) return divide_to_mix(card, p);
  const bool only_pairs = p.tile_rows > (p.is_general() ? 1 : 8);
  std::optional<Division> division = divide_once(card, p, only_pairs ? 2 : 1, segments);
  // Two tiles share their inputs and the loop's overhead, which is a gain unless it leaves warps or
  // multiprocessors idle. But a second variant of the kernel in a layer overflows the instruction
  // cache, which only large matrices make up for.
  const bool large = p.chunks() >= 64 && 10 * p.blocks(1) >= 19 * card.multiprocessors;
  if (large && p.tile_rows > 1 && !only_pairs) {
    const std::optional<Division> pairs = divide_once(card, p, 2, segments);
    if (pairs && division && pairs->tiles() <= division->tiles()) division = pairs;
  }
  return division ? *division : divide_finely(card, p, segments);
}

Grid grid_for(const Card& card, const Skinny& skinny) {
  const auto& [p, division, blocks_for_rows] = skinny;
  Grid grid{dim3(blocks_for_rows * p.row_tiles()), division.warps() * 32,
            division.warps() * division.ring_bytes + p.grid_bytes()};
  grid.one_each = static_cast<int>(grid.blocks.x) <= card.multiprocessors;
  // Blocks that start early would crowd the first multiprocessors to have room. Asking for more
  // shared memory holds each multiprocessor to its share.
  if (!grid.one_each && card.hopper) {
    const int share = ceil_div<int>(grid.blocks.x, card.multiprocessors);
    grid.shared_bytes = std::max(grid.shared_bytes, card.shared_bytes / share - 1280);
  }
  return grid;
}

}  // namespace

int skinny_tile_rows(int rows) { return rows == 1 ? 1 : rows <= 8 ? 8 : kSkinnyRows; }

int skinny_segments(const Card& card, Product p) {
  p.rows = p.kind == Product::Kind::Plain ? 1 : p.routing.per_row();
  p.tile_rows = skinny_tile_rows(1);
  p.order = {};
  const int segments = divide(card, p, 0).segments;
  if (p.kind != Product::Kind::Plain) return segments;
  // A batch pays for each segment with a round trip of its sums, so one row gives up a little.
  return std::min(segments, kMaxSegments / 2);
}

bool can_mix_experts(const Card& card, const Product& p) {
  return p.routing.per_row() <= most_warps(card, p, ring_bytes(p, 1, 1));
}

void launch_skinny(Queue& queue, const Product& p, const Work& work) {
  const Card& card = queue.card();
  const Division division = divide(card, p, queue.deterministic() ? skinny_segments(card, p) : 0);
  const Skinny skinny{p, division, p.blocks(division.tiles())};
  queue.launch(kernel_for(p, division.team_tiles), grid_for(card, skinny), skinny, work);
}

void launch_adapted_skinny(Queue& queue, const Product& p, const Adapters& adapters,
                           const Work& work) {
  const Division division = divide(queue.card(), p, 0);
  const int blocks = p.blocks(division.tiles());
  const AdaptedSkinny skinny{{p, division, blocks},
                             adapters,
                             std::min(blocks, queue.card().multiprocessors),
                             round_up(division.warps() * division.ring_bytes + p.grid_bytes(), 8)};
  Grid grid = grid_for(queue.card(), skinny);
  grid.shared_bytes = std::max(grid.shared_bytes, skinny.added_at + 64 * division.tiles());
  grid.threads += 32;
  queue.launch(p.is_general() ? skinny_kernel<1, 1, true, false, AdaptedSkinny>
                              : skinny_kernel<1, 1, false, false, AdaptedSkinny>,
               grid, skinny, work);
}

}  // namespace lanner::cuda
