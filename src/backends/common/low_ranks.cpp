#include "backends/common/low_ranks.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "base/half.h"
#include "base/sizes.h"

namespace lanner {
namespace {

constexpr int64_t kValuesInUnit = sizeof(LowRankPlace) / sizeof(uint16_t);

int64_t padded_side(int64_t count) { return round_up<int64_t>(count, kLowRankPadding); }

// Returns the units of the whole piece.
int64_t place_low_ranks(const Program& program, std::span<const LowRank> low_ranks,
                        std::vector<LowRankPlace>& places) {
  places.resize(low_ranks.empty() ? 0 : low_ranks.back().adapter + 1);
  int64_t units = std::ssize(places);
  for (const LowRank& low_rank : low_ranks) {
    const Weight &down = program.weights[low_rank.down], &up = program.weights[low_rank.up];
    const auto blocks = ceil_div<int64_t>(down.rows, kRankBlock);
    const auto take = [&](int64_t side) {
      const int64_t taken = blocks * kRankBlock * padded_side(side) / kValuesInUnit;
      if (units + taken > UINT32_MAX) fail("the adapters of {} are too large", up.name);
      return static_cast<uint32_t>(std::exchange(units, units + taken));
    };
    places[low_rank.adapter] = {static_cast<uint32_t>(blocks), take(down.cols), take(up.cols)};
  }
  return units;
}

}  // namespace

LowRankShape low_rank_shape(const Program& program, std::span<const LowRank> low_ranks) {
  std::vector<LowRankPlace> places;
  LowRankShape shape;
  shape.bytes = place_low_ranks(program, low_ranks, places) * int64_t{sizeof(LowRankPlace)};
  shape.adapters = static_cast<int>(places.size());
  for (const LowRankPlace& place : places) {
    shape.rank_blocks = std::max(shape.rank_blocks, static_cast<int>(place.rank_blocks));
  }
  return shape;
}

std::vector<uint16_t> pack_low_ranks(const Program& program, std::span<const LowRank> low_ranks) {
  std::vector<LowRankPlace> places;
  std::vector<uint16_t> packed(place_low_ranks(program, low_ranks, places) * kValuesInUnit);
  std::memcpy(packed.data(), places.data(), places.size() * sizeof(LowRankPlace));
  for (const LowRank& low_rank : low_ranks) {
    const Weight &down = program.weights[low_rank.down], &up = program.weights[low_rank.up];
    const LowRankPlace& place = places[low_rank.adapter];
    const std::vector<float> downs = down.floats(), ups = up.floats();
    for (int64_t rank = 0; rank < down.rows; ++rank) {
      std::ranges::transform(std::span(downs).subspan(rank * down.cols, down.cols),
                             &packed[place.down_at * kValuesInUnit + rank * padded_side(down.cols)],
                             float_to_bf16);
      const int64_t within = rank % kRankBlock;
      uint16_t* column =
          &packed[place.up_at * kValuesInUnit + (rank - within) * padded_side(up.cols) + within];
      for (int64_t output = 0; output < up.cols; ++output) {
        column[output * kRankBlock] = float_to_bf16(ups[rank * up.cols + output]);
      }
    }
  }
  return packed;
}

std::vector<AdapterTile> adapter_tiles(const Step& step, Rows kind) {
  if (!step.has_adapters()) return {};
  std::vector<std::pair<int, int>> rows;  // each one's adapter and index
  const auto add = [&](int adapter) { rows.emplace_back(adapter, static_cast<int>(rows.size())); };
  if (kind == Rows::Picked) {
    for (const StepOutput& output : step.outputs) add(step.sequences[output.sequence].adapter);
  } else {
    for (const StepSequence& sequence : step.sequences) {
      for (int i = 0; i < sequence.rows; ++i) add(sequence.adapter);
    }
  }
  std::ranges::sort(rows);
  if (rows.empty() || rows.back().first == kNoAdapter) return {};
  static std::atomic<uint32_t> serials = 1;
  const uint32_t serial = serials.fetch_add(2);
  std::vector<AdapterTile> tiles;
  for (const auto& [adapter, row] : rows) {
    if (tiles.empty() || tiles.back().adapter != adapter ||
        tiles.back().count == kAdapterTileRows) {
      tiles.push_back({.adapter = adapter, .serial = serial});
    }
    AdapterTile& tile = tiles.back();
    std::fill(tile.rows + tile.count++, tile.rows + kAdapterTileRows, row);
  }
  return tiles;
}

}  // namespace lanner
