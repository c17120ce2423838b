#pragma once

#include <algorithm>
#include <utility>

#include "backends/vulkan/ops/pass.h"
#include "backends/vulkan/shaders/product_interface.h"
#include "base/sizes.h"

// Chooses the shader and the shape of each product with packed weights.

namespace lanner::vulkan {

// Consecutive parts of the workspace.
struct Workspace {
  Address next;

  Address take(int64_t bytes) { return std::exchange(next, next + round_up<int64_t>(bytes, 256)); }
};

// Room for what stage_rows writes.
Address take_staging(Workspace& workspace, int64_t rows, int64_t width);

// A product of `in` with no result yet.
ProductArguments reading(const Pass& pass, Value in, const std::optional<NormSpec>& norm);

// The form in which a product reads its rows.
enum class Staging : uint8_t { None, ForTiles, ForDirect };
Staging staging_of(const Pass& pass, const Linear& op);
// The form in which the op also leaves its result in the workspace, for the product that follows.
Staging staging_after(const Pass& pass, const Attend& op);

// The op that is `distance` after one of the program's own, if it is of that kind.
template <class Wanted, class Kind>
const Wanted* neighbour(const Program& program, const Kind& op, int distance) {
  const auto own =
      std::ranges::find(program.ops, &op, [](const Op& any) { return std::get_if<Kind>(&any); });
  const int64_t index = own - program.ops.begin() + distance;
  return index >= 0 && index < std::ssize(program.ops) ? std::get_if<Wanted>(&program.ops[index])
                                                       : nullptr;
}

struct ProductOptions {
  bool is_staged = false;  // already, if its method needs that
  bool may_round = true;   // its inputs to int8
  uint32_t cores = 0;      // if given, a few rows keep to so many, which other work leaves idle
};

// In the functions below, `product` lacks only what depends on the matrix and the shape. Its
// `weights` count from the matrix's start.

// Each matrix's outputs follow the last one's.
void multiply(const Pass& pass, const std::vector<Matrix>& matrices, ProductArguments product,
              Address staged, std::string_view name, const ProductOptions& options = {});

// Takes each of the experts' choices alone. The routing is Route's output. Returns how many cores
// that leaves idle.
uint32_t multiply_choices(const Pass& pass, const Matrix& matrix, const ProductArguments& product,
                          std::string_view name);

inline constexpr uint32_t kLeastTileRows = 32;

struct TileShape {
  uint32_t threads, rows, outputs, subgroups_across;
};

TileShape tile_shape(const Abilities& abilities, uint32_t rows, uint32_t outputs);

// Replaces the product's source by the form that multiply_tiles reads.
void stage(const Pass& pass, Address staged, ProductArguments& product, bool for_direct = false);
void multiply_tiles(const Pass& pass, const Matrix& matrix, ProductArguments product,
                    const TileShape& shape, uint32_t tiles, std::string_view name);

}  // namespace lanner::vulkan
