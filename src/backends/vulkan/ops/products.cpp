#include "backends/vulkan/ops/products.h"

#include <algorithm>
#include <bit>

#include "backends/vulkan/costs.h"
#include "backends/vulkan/packing.h"

namespace lanner::vulkan {
namespace {

// Of multiply_rows. An emulated device compiles slowly, so it has one shader for several rows.
constexpr uint32_t kMostRowsAtOnce = 8, kEmulatedRowsAtOnce = 5;
constexpr uint32_t kMostDirectRows = 64;  // in a workgroup
// What a row's largest magnitude is staged as. If products are added in f16, they need room.
constexpr uint32_t kLargestStaged = 16384, kLargestStagedForF16Sums = 64;

bool may_add_in_f16(const Abilities& abilities) {
  return abilities.fragment == 0 && abilities.f16_arithmetic;
}

Encoding encoding_of(const Pass& pass, const Matrix& matrix) {
  return matrix.first(pass.program).encoding();
}

Kernel product_kernel(const Pass& pass, const Matrix& matrix, std::string_view shader,
                      uint32_t threads, std::initializer_list<uint32_t> more) {
  Kernel kernel{shader, threads, format_constants(encoding_of(pass, matrix))};
  kernel.constants.insert(kernel.constants.end(), more);
  return kernel;
}

Work prepare(const Pass& pass, const Matrix& matrix, std::string_view name,
             ProductArguments& product) {
  product.weights += pass.weights.packed(matrix);
  product.grid = pass.weights.grid(encoding_of(pass, matrix).format);
  product.bias = pass.weights.bias(matrix);
  product.outputs = matrix.outputs(pass.program);
  if (matrix.gated) product.ending = kGated;
  const double rows = 1.0 * product.rows * product.source_repeats;
  const auto row_bytes = static_cast<double>(matrix.first(pass.program).row_bytes());
  const double outputs = matrix.share * product.outputs;
  return {name, std::min<double>(rows, matrix.experts) * outputs * row_bytes,
          2 * rows * outputs * product.inputs, true};
}

// The chunks that multiply_rows can stage, of all its rows together.
uint32_t staging_room(const Abilities& abilities, Format format, bool in_bytes) {
  const uint32_t others = 4 * kMostRowsAtOnce * kSquareSharers + (uses_grid(format) ? 8192 : 16);
  return (abilities.shared_bytes - others) / 16 / (in_bytes ? kQuadsOfBytes : kQuadsOfFloats);
}

// Each workgroup stages whole rows, so there are only enough of them to give each core one.
// `all_outputs` are those of the matrices that run side by side. In a deterministic run the shape
// never depends on the rows. Returns the number of workgroups.
uint32_t multiply_rows(const Pass& pass, const Matrix& matrix, ProductArguments product,
                       uint32_t all_outputs, std::string_view name,
                       const ProductOptions& options = {}) {
  const Work work = prepare(pass, matrix, name, product);
  const Abilities& abilities = pass.abilities;
  const uint32_t rows = product.rows * product.source_repeats;
  const uint32_t at_once = rows == 1 || product.routing != 0 ? 1
                           : abilities.emulated ? kEmulatedRowsAtOnce
                                                : ceil_div(rows, ceil_div(rows, kMostRowsAtOnce));
  const uint32_t row_groups = ceil_div(rows, at_once);
  const uint32_t copies_for_a_row = product.routing != 0 ? product.experts_per_row : 1;
  const uint32_t copies = pass.deterministic ? copies_for_a_row : row_groups;
  const uint32_t threads = abilities.large_workgroup;
  const uint32_t cores =
      options.cores != 0 && !pass.deterministic ? options.cores : abilities.cores;
  const uint32_t waves = ceil_div(copies * ceil_div(all_outputs, threads), cores);
  product.height = round_up(ceil_div(all_outputs, cores * waves / copies), kBandRows);

  const Format format = encoding_of(pass, matrix).format;
  const bool in_bytes = is_quantized(format) && format != Format::F8_E4M3 && options.may_round;
  const uint32_t room = staging_room(abilities, format, in_bytes), depth = in_bytes ? 2 : 1;
  product.slices =
      std::min({threads / product.height, 32 * depth, ceil_div(product.inputs, kChunkColumns),
                room / depth / (pass.deterministic ? kMostRowsAtOnce : at_once)});
  const Kernel kernel = product_kernel(
      pass, matrix, abilities.integer_dot ? "multiply_rows.INTEGER_DOT" : "multiply_rows", threads,
      {at_once, std::min(room / at_once, 512U), in_bytes});
  const Grid grid{row_groups, ceil_div(product.outputs, product.height)};
  pass.commands.dispatch(kernel, grid, product, work);
  return grid.x * grid.y;
}

// As in multiply_rows, a workgroup for each core. Subgroups with the same outputs form a set.
// Returns the threads of a workgroup, which may be fewer than were offered.
uint32_t share_subgroups(const Abilities& abilities, uint32_t threads, uint32_t set_outputs,
                         uint32_t all_sets, uint32_t most_slices, ProductArguments& product) {
  uint32_t subgroups = threads / abilities.lanes;
  const uint32_t cores = abilities.cores;
  const uint32_t sets = ceil_div(all_sets, cores * ceil_div(all_sets, cores * subgroups));
  if (2 * sets > subgroups) subgroups = sets;
  product.slices = std::min(subgroups / sets, most_slices);
  product.height = (product.slices == 1 ? subgroups : sets) * set_outputs;
  return subgroups * abilities.lanes;
}

void multiply_slices(const Pass& pass, const Matrix& matrix, ProductArguments product,
                     uint32_t all_outputs, std::string_view name) {
  const Work work = prepare(pass, matrix, name, product);
  const Abilities& abilities = pass.abilities;
  const bool quantized = is_quantized(encoding_of(pass, matrix).format);
  const bool emulated = abilities.fragment == kEmulatedFragment;
  const uint32_t down = emulated || product.rows > abilities.fragment ? 2 : 1;
  const uint32_t depth = emulated ? 1 : (quantized ? 4 : 2) / down;
  const uint32_t row_groups = ceil_div(product.rows, down * abilities.fragment);
  const uint32_t threads =
      share_subgroups(abilities, std::min(abilities.large_workgroup, 512U), abilities.lanes,
                      ceil_div(all_outputs, abilities.lanes) * row_groups,
                      ceil_div(product.inputs, kChunkColumns), product);
  pass.commands.dispatch(product_kernel(pass, matrix, "multiply_slices.COOPERATIVE", threads,
                                        {abilities.fragment, down, depth}),
                         {row_groups, ceil_div(product.outputs, product.height)}, product, work);
}

// `bits` are those of a weight in the widest of the matrices that run side by side.
void multiply_direct(const Pass& pass, const Matrix& matrix, ProductArguments product,
                     uint32_t all_outputs, int64_t bits, std::string_view name) {
  const Work work = prepare(pass, matrix, name, product);
  const Abilities& abilities = pass.abilities;
  const uint32_t row_groups = ceil_div(product.rows, kMostDirectRows);
  const uint32_t down = std::bit_ceil(ceil_div(product.rows, row_groups * kDirectRows));
  // The fewer registers the sums and weights take, the more threads there can be.
  const bool is_light = down == 1 && bits < 8;
  // With one workgroup for each core, more and thinner subgroups hide more of a full batch's waits.
  const bool is_thin =
      down == 8 && row_groups == 1 && bits < 8 && all_outputs <= 256 * abilities.cores;
  const uint32_t offered = is_light ? abilities.large_workgroup : down <= 2 || is_thin ? 512 : 256;
  const uint32_t bands = is_light || is_thin || bits >= 16 ? 1 : 2;
  const uint32_t ahead = down == 1 ? 4 : is_thin ? 1 : 2;
  const uint32_t threads = share_subgroups(abilities, offered, bands * kBandRows,
                                           ceil_div(all_outputs, bands * kBandRows) * row_groups,
                                           ceil_div(product.inputs, kStepColumns), product);
  const Kernel kernel = product_kernel(
      pass, matrix, "multiply_direct.COOPERATIVE", threads,
      {bands, down, ahead, abilities.layout->weight_order, abilities.layout->input_order});
  pass.commands.dispatch(kernel, {row_groups, ceil_div(product.outputs, product.height)}, product,
                         work);
}

// Large tiles load the least for each product, if there are enough of them to fill the device.
bool suits_large_tiles(const Abilities& abilities, uint32_t rows, uint32_t outputs) {
  return rows > kCosts.small_tile_rows &&
         ceil_div(rows, 128) * ceil_div(outputs, 128) >= abilities.cores / 2;
}

enum class Method : uint8_t { Rows, Direct, Slices, Tiles };

uint32_t padded_outputs(const Pass& pass, const std::vector<Matrix>& matrices) {
  uint32_t outputs = 0;
  for (const Matrix& matrix : matrices)
    outputs += round_up(matrix.outputs(pass.program), kBandRows);
  return outputs;
}

Method method_for(const Pass& pass, const std::vector<Matrix>& matrices, uint32_t rows) {
  const Abilities& abilities = pass.abilities;
  if (pass.deterministic) return Method::Rows;
  if (abilities.fragment == 0) return rows > kCosts.untiled_rows ? Method::Tiles : Method::Rows;
  if (rows <= kCosts.unstaged_rows) return Method::Rows;
  // Two chunks of float32 weights for each of two rows would fill a thread's registers.
  const bool direct = abilities.layout && std::ranges::none_of(matrices, [&](const Matrix& matrix) {
                        return encoding_of(pass, matrix).format == Format::F32;
                      });
  if (direct && rows <= kCosts.direct_rows) return Method::Direct;
  if (suits_large_tiles(abilities, rows, padded_outputs(pass, matrices))) return Method::Tiles;
  return direct ? Method::Direct : Method::Slices;
}

}  // namespace

// Whole matrices of rows are read, and so past the last row.
Address take_staging(Workspace& workspace, int64_t rows, int64_t width) {
  return workspace.take(rows * (2 * round_up(width, kStepColumns) + 4) + 64 * kMostDirectRows);
}

Staging staging_of(const Pass& pass, const Linear& op) {
  const Method method = method_for(pass, matrices_of(pass.program, op), pass.rows(op.in).count);
  if (method == Method::Rows) return Staging::None;
  return method == Method::Direct ? Staging::ForDirect : Staging::ForTiles;
}

ProductArguments reading(const Pass& pass, Value in, const std::optional<NormSpec>& norm) {
  return {.source = pass.address(in),
          .gain = norm ? pass.weights.floats(norm->gain) : 0,
          .source_stride = pass.stride(in),
          .rows = pass.rows(in).count,
          .inputs = static_cast<uint>(in.width),
          .experts_per_row = 1,
          .source_repeats = 1,
          .epsilon = epsilon_of(norm),
          .activation = {kIdentity}};
}

void stage(const Pass& pass, Address staged, ProductArguments& product, bool for_direct) {
  ProductArguments staging = product;
  staging.result = product.source = staged;
  const Abilities& abilities = pass.abilities;
  const uint32_t threads = product.rows < abilities.cores ? abilities.large_workgroup
                                                          : std::min(256U, 8 * abilities.lanes);
  const uint32_t largest = may_add_in_f16(abilities) ? kLargestStagedForF16Sums : kLargestStaged;
  pass.commands.dispatch({"stage_rows", threads, {for_direct, largest}}, {product.rows}, staging,
                         {"stage rows", 6.0 * product.rows * product.inputs});
}

TileShape tile_shape(const Abilities& abilities, uint32_t rows, uint32_t outputs) {
  const bool large = suits_large_tiles(abilities, rows, outputs);
  if (abilities.fragment == 16) {
    return large ? TileShape{256, 128, 256, 4} : TileShape{128, kLeastTileRows, 64, 2};
  }
  return large && abilities.lanes > 16 ? TileShape{128, 64, 128}
                                       : TileShape{64, kLeastTileRows, 64, 2};
}

void multiply_tiles(const Pass& pass, const Matrix& matrix, ProductArguments product,
                    const TileShape& shape, uint32_t tiles, std::string_view name) {
  const Work work = prepare(pass, matrix, name, product);
  const uint32_t fragment = pass.abilities.fragment;
  // Weights that are floats would lose more by sums in f16 than by their own rounding.
  const bool adds_in_f16 =
      may_add_in_f16(pass.abilities) && is_quantized(encoding_of(pass, matrix).format);
  const Kernel kernel =
      adds_in_f16
          ? product_kernel(pass, matrix, "multiply_tiles.F16_ARITHMETIC", shape.threads,
                           {shape.rows, shape.outputs, pass.abilities.emulated ? 1U : 4U})
          : product_kernel(
                pass, matrix, fragment != 0 ? "multiply_tiles.COOPERATIVE" : "multiply_tiles",
                shape.threads, {shape.rows, shape.outputs, fragment, shape.subgroups_across});
  pass.commands.dispatch(kernel, {ceil_div(product.outputs, shape.outputs), tiles}, product, work);
}

uint32_t multiply_choices(const Pass& pass, const Matrix& matrix, const ProductArguments& product,
                          std::string_view name) {
  const uint32_t cores = pass.abilities.cores;
  const uint32_t busy = multiply_rows(pass, matrix, product, matrix.outputs(pass.program), name);
  return round_up(busy, cores) - busy;
}

void multiply(const Pass& pass, const std::vector<Matrix>& matrices, ProductArguments product,
              Address staged, std::string_view name, const ProductOptions& options) {
  const uint32_t all_outputs = padded_outputs(pass, matrices);
  int64_t bits = 0;
  for (const Matrix& matrix : matrices) {
    bits = std::max(bits, 8 * matrix.first(pass.program).row_bytes() / product.inputs);
  }
  const Method method = method_for(pass, matrices, product.rows);
  if (options.is_staged) {
    product.source = staged;
  } else if (method != Method::Rows) {
    stage(pass, staged, product, method == Method::Direct);
  }
  const TileShape shape = tile_shape(pass.abilities, product.rows, all_outputs);
  for (const Matrix& matrix : matrices) {
    if (&matrix != matrices.data()) pass.commands.overlap();
    if (method == Method::Direct) {
      multiply_direct(pass, matrix, product, all_outputs, bits, name);
    } else if (method == Method::Slices) {
      multiply_slices(pass, matrix, product, all_outputs, name);
    } else if (method == Method::Tiles) {
      multiply_tiles(pass, matrix, product, shape, ceil_div(product.rows, shape.rows), name);
    } else {
      multiply_rows(pass, matrix, product, all_outputs, name, options);
    }
    product.result += sizeof(float) * matrix.outputs(pass.program);
  }
}

}  // namespace lanner::vulkan
