// The ops on a row's heads or groups, and the choice of its blocks of keys.

#include <algorithm>
#include <bit>

#include "backends/vulkan/ops/products.h"
#include "backends/vulkan/packing.h"
#include "base/sizes.h"

namespace lanner::vulkan {
namespace {

constexpr uint32_t kGroupThreads = 64, kBlockThreads = 128;
constexpr int64_t kMostScoreBytes = 64 << 20;  // more rows go in several dispatches

int64_t rows_scored_at_once(int64_t rows, int64_t blocks) {
  return std::clamp<int64_t>(kMostScoreBytes / (4 * blocks), 1, rows);
}

// Each head is a product of its own, and all run side by side.
void multiply_heads_in_tiles(const Pass& pass, const HeadLinear& op) {
  const int inputs = op.in.width / op.heads, outputs = op.out.width / op.heads;
  const uint32_t rows = pass.rows(op.out).count;
  const int64_t head_bytes = ceil_div<int64_t>(outputs, kBandRows) *
                             band_bytes(pass.program.weights[op.weights].encoding(), inputs);
  Workspace workspace{pass.workspace};
  std::vector<ProductArguments> products;
  for (int head = 0; head < op.heads; ++head) {
    ProductArguments& product =
        products.emplace_back(reading(pass, op.in.columns(head * inputs, inputs), std::nullopt));
    product.weights = head * head_bytes;
    product.result = pass.address(op.out.columns(head * outputs, outputs));
    product.result_stride = pass.stride(op.out);
    if (head > 0) pass.commands.overlap();
    stage(pass, take_staging(workspace, rows, inputs), product);
  }
  const Matrix matrix = matrix_of(op);
  const TileShape shape = tile_shape(pass.abilities, rows, op.out.width);
  for (const ProductArguments& product : products) {
    if (&product != products.data()) pass.commands.overlap();
    multiply_tiles(pass, matrix, product, shape, ceil_div(rows, shape.rows), "multiply: heads");
  }
}

}  // namespace

int64_t workspace_bytes(const Program&, const HeadLinear& op, int64_t rows, int) {
  Workspace workspace{0};
  take_staging(workspace, rows, op.in.width / op.heads);
  return static_cast<int64_t>(workspace.next) * op.heads;
}

void record(const Pass& pass, const HeadLinear& op) {
  if (pass.rows(op.out).count > kLeastTileRows && !pass.deterministic) {
    return multiply_heads_in_tiles(pass, op);
  }
  const Weight& weight = pass.program.weights[op.weights];
  const HeadLinearArguments arguments{.source = pass.address(op.in),
                                      .weights = pass.weights.packed(matrix_of(op)),
                                      .grid = pass.weights.grid(weight.format),
                                      .result = pass.address(op.out),
                                      .source_stride = pass.stride(op.in),
                                      .rows = pass.rows(op.out).count,
                                      .inputs = static_cast<uint>(weight.cols),
                                      .outputs = static_cast<uint>(op.out.width / op.heads)};
  pass.commands.dispatch(
      {"head_linear", kGroupThreads, format_constants(weight.encoding())},
      {ceil_div(arguments.rows, kHeadLinearRows), ceil_div(arguments.outputs, kGroupThreads),
       static_cast<uint32_t>(op.heads)},
      arguments,
      {"multiply: heads", static_cast<double>(weight.bytes()),
       2.0 * arguments.rows * op.out.width * arguments.inputs});
}

void record(const Pass& pass, const SumGroups& op) {
  const bool across = op.direction == SumGroups::Direction::Across;
  const SumArguments arguments{.source = pass.address(op.in),
                               .result = pass.address(op.out),
                               .source_stride = pass.stride(op.in),
                               .groups = static_cast<uint>(op.in.width / op.group),
                               .group = static_cast<uint>(op.group)};
  pass.commands.dispatch({"sum_groups", kGroupThreads, {across}},
                         {pass.rows(op.out).count,
                          across ? ceil_div(arguments.group, kGroupThreads) : arguments.groups},
                         arguments, {"sum groups", pass.bytes(op.in)});
}

void record(const Pass& pass, const Repeat& op) {
  const RepeatArguments arguments{.source = pass.address(op.in),
                                  .gates = pass.address(op.gates),
                                  .residual = pass.address(op.residual),
                                  .result = pass.address(op.out),
                                  .source_stride = pass.stride(op.in),
                                  .gate_stride = pass.stride(op.gates),
                                  .residual_stride = pass.stride(op.residual),
                                  .width = static_cast<uint>(op.in.width),
                                  .scale = op.scale,
                                  .activation = arguments_of(op.activation)};
  pass.commands.dispatch({"repeat", kGroupThreads},
                         {pass.rows(op.out).count, ceil_div(arguments.width, kGroupThreads),
                          static_cast<uint32_t>(op.copies)},
                         arguments, {"repeat", 2 * pass.bytes(op.out)});
}

int64_t workspace_bytes(const Program&, const ChooseBlocks& op, int64_t rows, int context) {
  const int64_t blocks = std::bit_ceil<uint32_t>(std::max(context, kPageTokens)) / op.block_tokens;
  return 4 * blocks * rows_scored_at_once(rows, blocks);
}

void record(const Pass& pass, const ChooseBlocks& op) {
  const uint32_t rows = pass.frame.all.count;
  const uint32_t blocks = ceil_div<uint32_t>(pass.frame.longest, op.block_tokens);
  BlockArguments arguments{
      .queries = pass.address(op.queries),
      .keys = pass.address(op.keys),
      .frequencies = pass.weights.floats(op.rope.frequencies),
      .rows = pass.frame.all.infos,
      .scores = pass.workspace,
      .result = pass.address(op.out),
      .query_stride = pass.stride(op.queries),
      .key_stride = pass.stride(op.keys),
      .score_stride = blocks,
      .heads = static_cast<uint>(op.queries.width / op.keys.width),
      .size = static_cast<uint>(op.keys.width),
      .pairs = static_cast<uint>(pass.program.weights[op.rope.frequencies].cols),
      .block_tokens = static_cast<uint>(op.block_tokens),
      .count = static_cast<uint>(op.out.width),
      .factor = op.rope.factor,
      .cache = pass.cache.arguments(op.cache)};
  const auto dispatch = [&](uint32_t phase, Grid grid, double row_floats) {
    pass.commands.dispatch({"choose_blocks", kBlockThreads, {phase}}, grid, arguments,
                           {"choose blocks", 4 * row_floats * grid.x});
  };
  dispatch(kStoreBlocks, {rows}, op.keys.width);
  const auto at_once = static_cast<uint32_t>(rows_scored_at_once(rows, blocks));
  for (; arguments.first_row < rows; arguments.first_row += at_once) {
    const uint32_t count = std::min(at_once, rows - arguments.first_row);
    if (blocks > arguments.count) {
      dispatch(kScoreBlocks, {count, ceil_div(blocks, kBlockThreads)},
               1.0 * blocks * op.keys.width);
    }
    dispatch(kSelectBlocks, {count}, 32.0 * blocks);  // it reads the scores once for each bit
  }
}

}  // namespace lanner::vulkan
