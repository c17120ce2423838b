#include "backends/vulkan/ops/pass.h"
#include "base/sizes.h"

namespace lanner::vulkan {
namespace {

constexpr uint32_t kMoveThreads = 256;

// `moved` is the value whose rows and width the op has.
void record_move(const Pass& pass, std::string_view name, std::optional<Value> in, Value moved,
                 MoveArguments arguments) {
  arguments.source = pass.address(in), arguments.source_stride = pass.stride(in);
  arguments.rows = pass.rows(moved).infos;
  arguments.width = moved.width;
  pass.commands.dispatch({"move", kMoveThreads},
                         {pass.rows(moved).count, ceil_div(arguments.width, kMoveThreads)},
                         arguments, {name, 2 * pass.bytes(moved)});
}

}  // namespace

void record(const Pass& pass, const Keep& op) {
  record_move(pass, "keep", op.in, op.in, {.places = pass.frame.places});
}

void record(const Pass& pass, const Recall& op) {
  MoveArguments arguments{.result = pass.address(op.out)};
  if (op.from != Recall::From::Nowhere) {
    arguments.places = pass.frame.places + (op.from == Recall::From::Before ? sizeof(Address) : 0);
  }
  record_move(pass, "recall", op.in, op.out, arguments);
}

void record(const Pass& pass, const PickColumns& op) {
  record_move(pass, "pick columns", op.in, op.out,
              {.result = pass.address(op.out),
               .columns = pass.weights.floats(op.columns),
               .absent = kAbsentColumn});
}

}  // namespace lanner::vulkan
