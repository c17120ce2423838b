#include <algorithm>

#include "backends/vulkan/costs.h"
#include "backends/vulkan/offload/expert_stream.h"
#include "backends/vulkan/ops/products.h"
#include "base/sizes.h"

namespace lanner::vulkan {
namespace {

constexpr uint32_t kMixThreads = 128, kChoiceThreads = 64;

struct ExpertsMemory {
  int64_t choices;
  uint32_t hidden_width;
  Address hidden, answers, tiles, sorted;
  Address inputs, staged_hidden;
  Address chosen_tiles = 0;  // those of a streamed piece
  Address shared_hidden = 0, shared_answer = 0;
  Address shared_inputs = 0;  // of one product and then of the other

  ExpertsMemory(Workspace& workspace, const Program& program, const Experts& op, int64_t rows)
      : choices(rows * op.routes.width / 2),
        hidden_width(program.weights[op.down.weight].cols),
        hidden(workspace.take(4 * choices * hidden_width)),
        answers(workspace.take(4 * choices * op.out.width)),
        tiles(workspace.take(sizeof(ExpertTile) * (choices / kLeastTileRows + op.experts))),
        sorted(workspace.take(4 * choices)),
        inputs(take_staging(workspace, rows, op.in.width)),
        staged_hidden(take_staging(workspace, choices, hidden_width)) {
    if (op.hosted) chosen_tiles = workspace.take(static_cast<int64_t>(sorted - tiles));
    if (!op.shared) return;
    shared_hidden = workspace.take(4 * rows * hidden_width);
    shared_answer = workspace.take(4 * rows * op.out.width);
    shared_inputs = take_staging(workspace, rows, std::max<int64_t>(op.in.width, hidden_width));
  }
};

// Multiplies the sorted tiles by the gates and ups, or by the downs.
void multiply_stack(const Pass& pass, const Experts& op, bool is_down, ProductArguments product,
                    const ExpertsMemory& memory, const TileShape& shape, uint32_t tiles) {
  Matrix matrix = is_down ? down_of(op) : gate_and_up_of(op);
  const std::string_view name = is_down ? "experts: down" : "experts: gated";
  product.routing = op.hosted ? memory.chosen_tiles : memory.tiles;
  if (!op.hosted) return multiply_tiles(pass, matrix, product, shape, tiles, name);
  pass.expert_stream->record(
      pass.commands, op, is_down, [&](const ExpertPiece& piece, Address weights) {
        const auto first = static_cast<uint>(piece.first);
        pass.commands.overlap();
        pass.commands.dispatch({"choose_tiles", kChoiceThreads}, {ceil_div(tiles, kChoiceThreads)},
                               TileChoiceArguments{memory.tiles, memory.chosen_tiles, tiles, first,
                                                   first + piece.count},
                               {"experts: sort"});
        matrix.piece = weights;
        matrix.share = static_cast<double>(piece.count) / op.experts;
        multiply_tiles(pass, matrix, product, shape, tiles, name);
      });
}

std::string_view name_of(const Pass& pass, const Linear& op) {
  if (op.out == pass.program.logits) return "multiply: logits";
  if (op.gated) return "multiply: gated";
  if (op.residual) return op.in.width > 2 * op.out.width ? "multiply: down" : "multiply: residual";
  return op.parts.size() > 1 ? "multiply: parts" : "multiply";
}

}  // namespace

int64_t workspace_bytes(const Program& program, const Linear& op, int64_t rows, int) {
  Workspace workspace{0};
  take_staging(workspace, rows, op.in.width);
  return std::max(static_cast<int64_t>(workspace.next), low_rank_bytes(program, op, rows));
}

int64_t workspace_bytes(const Program& program, const Experts& op, int64_t rows, int) {
  if (op.experts > static_cast<int>(kMaxExperts)) {
    fail("the Vulkan backend takes at most {} experts, not {}", kMaxExperts, op.experts);
  }
  Workspace workspace{0};
  const ExpertsMemory memory(workspace, program, op, rows);
  return static_cast<int64_t>(workspace.next);
}

void record(const Pass& pass, const Linear& op) {
  ProductArguments product = reading(pass, op.in, op.norm);
  const std::optional<Value> operand = op.residual ? op.residual : op.up;
  product.operand = pass.address(operand);
  product.operand_stride = pass.stride(operand);
  product.ending = op.residual ? kPlusOperand : 0;
  product.activation = arguments_of(op.activation);
  product.result = pass.address(op.out);
  product.result_stride = pass.stride(op.out);
  Workspace workspace{pass.workspace};
  // A layer norm's output can have channels so large that int8 would cost a head its accuracy.
  const bool may_round = op.norm || op.out != pass.program.logits;
  const auto* attend = neighbour<Attend>(pass.program, op, -1);
  const bool is_staged = attend && staging_after(pass, *attend) != Staging::None;
  multiply(pass, matrices_of(pass.program, op), product,
           take_staging(workspace, product.rows, product.inputs), name_of(pass, op),
           {.is_staged = is_staged, .may_round = may_round});
  record_low_ranks(pass, op);
}

void record(const Pass& pass, const Route& op) {
  Kernel kernel{"route", pass.abilities.lanes};
  kernel.constants.assign(
      {static_cast<uint32_t>(op.logits.width), static_cast<uint32_t>(op.ranking.groups),
       static_cast<uint32_t>(op.ranking.kept_groups), static_cast<uint32_t>(op.ranking.leaders)});
  pass.commands.dispatch(kernel, {pass.rows(op.out).count},
                         RouteArguments{.logits = pass.address(op.logits),
                                        .expert_scales = pass.weights.floats(op.expert_scales),
                                        .biases = pass.weights.floats(op.ranking.biases),
                                        .routes = pass.address(op.out),
                                        .logits_stride = pass.stride(op.logits),
                                        .count = static_cast<uint>(op.count),
                                        .renormalize = op.renormalize,
                                        .softmax = op.ranking.softmax,
                                        .first_held = static_cast<uint>(op.first_held),
                                        .held = op.held != 0 ? op.held : kMaxExperts},
                         {"route"});
}

void record(const Pass& pass, const Experts& op) {
  const uint32_t rows = pass.rows(op.in).count, count = op.routes.width / 2, choices = rows * count;
  if (op.hosted && !pass.expert_stream->takes(rows)) {
    return record(pass, Handoff{op.hosted->in, op.hosted->host, op.out});
  }
  const uint32_t width = op.out.width, experts = op.experts;
  Workspace workspace{pass.workspace};
  const ExpertsMemory memory(workspace, pass.program, op, rows);
  ProductArguments up = reading(pass, op.in, op.norm), down = up;
  up.result = down.source = memory.hidden;
  up.result_stride = down.source_stride = down.inputs = memory.hidden_width;
  up.source_repeats = up.experts_per_row = down.experts_per_row = count;
  up.activation = arguments_of(op.activation);
  down.gain = 0;
  down.epsilon = kNoNorm;
  down.rows = choices;
  down.result = memory.answers;
  down.result_stride = width;

  // The shared expert's products run beside the routing and beside the others' first product.
  ProductArguments shared_up = up, shared_down = down;
  shared_up.source_repeats = 1;
  shared_up.result = shared_down.source = memory.shared_hidden;
  shared_down.rows = rows;
  shared_down.result = memory.shared_answer;
  if (op.shared) {
    if (neighbour<Route>(pass.program, op, -1)) pass.commands.overlap();
    multiply(pass, {gate_and_up_of(*op.shared)}, shared_up, memory.shared_inputs,
             "experts: shared");
  }
  const auto finish_shared = [&](uint32_t cores) {
    if (!op.shared) return;
    pass.commands.overlap();
    multiply(pass, {down_of(*op.shared)}, shared_down, memory.shared_inputs, "experts: shared",
             {.cores = cores});
  };

  if (!op.hosted && (choices <= std::max(kCosts.untiled_choices, experts) || pass.deterministic)) {
    up.routing = down.routing = pass.address(op.routes);
    const uint32_t idle = multiply_choices(pass, gate_and_up_of(op), up, "experts: gated");
    // A workgroup fills a core, so with more than are idle it would wait for the experts.
    finish_shared(idle * kCosts.most_cores_to_one_idle >= pass.abilities.cores ? idle : 0);
    multiply_choices(pass, down_of(op), down, "experts: down");
  } else {
    const TileShape shape = tile_shape(pass.abilities, choices / experts, experts * width);
    const uint32_t tiles = choices / shape.rows + std::min(experts, choices);
    pass.commands.dispatch({"sort_choices", pass.abilities.large_workgroup}, {},
                           SortArguments{pass.address(op.routes), memory.tiles, memory.sorted,
                                         choices, count, experts, shape.rows, tiles},
                           {"experts: sort"});
    pass.commands.overlap();
    stage(pass, memory.inputs, up);
    multiply_stack(pass, op, false, up, memory, shape, tiles);
    finish_shared(0);
    stage(pass, memory.staged_hidden, down);
    multiply_stack(pass, op, true, down, memory, shape, tiles);
  }
  const std::optional<Value> logit = op.shared ? op.shared->logit : std::nullopt;
  pass.commands.dispatch({"mix_experts", kMixThreads, {count}},
                         {rows, ceil_div(width, kMixThreads)},
                         MixArguments{.answers = memory.answers,
                                      .routes = pass.address(op.routes),
                                      .shared_answer = memory.shared_answer,
                                      .shared_logit = pass.address(logit),
                                      .residual = pass.address(op.residual),
                                      .result = pass.address(op.out),
                                      .logit_stride = pass.stride(logit),
                                      .residual_stride = pass.stride(op.residual),
                                      .width = width},
                         {"experts: mix", (count + 2) * pass.bytes(op.out)});
}

}  // namespace lanner::vulkan
