// What adapters add to a Linear, in two dispatches after its product. So such a Linear takes no
// activation.

#include "backends/common/low_ranks.h"

#include <algorithm>
#include <utility>

#include "backends/vulkan/ops/pass.h"
#include "base/sizes.h"

namespace lanner::vulkan {
namespace {

constexpr uint32_t kLowRankThreads = 256;

}  // namespace

int64_t low_rank_bytes(const Program& program, const Linear& op, int64_t rows) {
  int64_t blocks = 0;
  for (const Projection& part : op.parts)
    blocks += low_rank_shape(program, part.low_ranks).rank_blocks;
  return 4 * rows * blocks * kRankBlock;
}

void record_low_ranks(const Pass& pass, const Linear& op) {
  if (!op.has_adapters() || !pass.frame.has_adapters) return;
  LowRankArguments arguments{.values = pass.address(op.in),
                             .gain = op.norm ? pass.weights.floats(op.norm->gain) : 0,
                             .rows = pass.rows(op.out).infos,
                             .ranks = pass.workspace,
                             .stride = pass.stride(op.in),
                             .inputs = static_cast<uint>(op.in.width),
                             .epsilon = epsilon_of(op.norm)};
  uint32_t parts = 0, column = 0, most_ranks = 0, most_outputs = 0;
  for (const Projection& part : op.parts) {
    const auto outputs = static_cast<uint>(pass.program.weights[part.weight].rows);
    const uint first_column = std::exchange(column, column + outputs);
    if (part.low_ranks.empty()) continue;
    const LowRankShape shape = low_rank_shape(pass.program, part.low_ranks);
    const uint ranks = shape.rank_blocks * kRankBlock;
    arguments.parts[parts++] = {
        .places = pass.weights.low_ranks(part),
        .adapters = static_cast<uint>(shape.adapters),
        .first_rank = std::exchange(arguments.rank_stride, arguments.rank_stride + ranks),
        .first_column = first_column,
        .outputs = outputs};
    most_ranks = std::max(most_ranks, ranks);
    most_outputs = std::max(most_outputs, outputs);
  }
  const uint32_t rows = pass.rows(op.out).count;
  // Each row reads the weights for itself.
  const auto work = [&](std::string_view name, double weights) {
    return Work{name, 2 * weights * rows, 2 * weights * rows, /*divisible=*/true};
  };
  pass.commands.dispatch({"low_rank_down", kLowRankThreads},
                         {rows, most_ranks / kRanksInGroup, parts}, arguments,
                         work("adapters down", 1.0 * arguments.rank_stride * op.in.width));
  arguments.values = pass.address(op.out);
  arguments.stride = pass.stride(op.out);
  pass.commands.dispatch({"low_rank_up", kLowRankThreads},
                         {rows, ceil_div(most_outputs, kLowRankThreads), parts}, arguments,
                         work("adapters up", 1.0 * most_ranks * op.out.width));
}

}  // namespace lanner::vulkan
