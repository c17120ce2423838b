#include <algorithm>

#include "backends/vulkan/costs.h"
#include "backends/vulkan/ops/pass.h"
#include "backends/vulkan/packing.h"
#include "base/sizes.h"

namespace lanner::vulkan {
namespace {

constexpr uint32_t kRowsAtOnce = 4;  // in multiply_rows, which multiply_slices beats with more
constexpr uint32_t kLeastTileRows = 32, kMostSliceRows = 32;
constexpr uint32_t kMixThreads = 128;

// Consecutive parts of the workspace.
struct Workspace {
  Address next;

  Address take(int64_t bytes) { return std::exchange(next, next + round_up<int64_t>(bytes, 256)); }
};

// What stage_rows writes. multiply_slices reads whole fragments, and so past the last row.
struct Staged {
  Address rows, factors;

  Staged(Workspace& workspace, int64_t count, int64_t width)
      : rows(workspace.take(2 * count * round_up(width, kChunkColumns) + 32 * kMostSliceRows)),
        factors(workspace.take(4 * count)) {}
};

struct ExpertsMemory {
  int64_t choices;
  uint32_t hidden_width;
  Address hidden, answers, tiles, sorted;
  Staged inputs, staged_hidden;
  Address shared_hidden = 0, shared_answer = 0;
  std::optional<Staged> shared_inputs;  // of one product and then of the other

  ExpertsMemory(Workspace& workspace, const Program& program, const Experts& op, int64_t rows)
      : choices(rows * op.routes.width / 2),
        hidden_width(program.weights[op.down.weight].cols),
        hidden(workspace.take(4 * choices * hidden_width)),
        answers(workspace.take(4 * choices * op.out.width)),
        tiles(workspace.take(sizeof(ExpertTile) * (choices / kLeastTileRows + op.experts))),
        sorted(workspace.take(4 * choices)),
        inputs(workspace, rows, op.in.width),
        staged_hidden(workspace, choices, hidden_width) {
    if (!op.shared) return;
    shared_hidden = workspace.take(4 * rows * hidden_width);
    shared_answer = workspace.take(4 * rows * op.out.width);
    shared_inputs.emplace(workspace, rows, std::max<int64_t>(op.in.width, hidden_width));
  }
};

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

// Replaces the product's source by its staged form.
void stage(const Pass& pass, const Staged& staged, ProductArguments& product) {
  product.factors = staged.factors;
  ProductArguments staging = product;
  staging.result = product.source = staged.rows;
  const Abilities& abilities = pass.abilities;
  const uint32_t threads = product.rows < abilities.cores ? abilities.large_workgroup
                                                          : std::min(256U, 8 * abilities.lanes);
  pass.commands.dispatch({"stage_rows", threads}, {product.rows}, staging,
                         {"stage rows", 6.0 * product.rows * product.inputs});
}

Work prepare(const Pass& pass, const Matrix& matrix, std::string_view name,
             ProductArguments& product) {
  product.weights = pass.weights.packed(matrix);
  product.bias = pass.weights.bias(matrix);
  product.outputs = matrix.outputs(pass.program);
  if (matrix.gated) product.ending = kGated;
  const double rows = 1.0 * product.rows * product.source_repeats;
  const auto row_bytes = static_cast<double>(matrix.first(pass.program).row_bytes());
  return {name, std::min<double>(rows, matrix.experts) * product.outputs * row_bytes,
          2 * rows * product.outputs * product.inputs, true};
}

// Each workgroup stages the whole row, so there are only enough of them to give each core one:
// `all_outputs` are those of all that run at once for a row. The shape never depends on the rows.
void multiply_rows(const Pass& pass, const Matrix& matrix, ProductArguments product,
                   uint32_t all_outputs, std::string_view name, bool may_round = true) {
  const Work work = prepare(pass, matrix, name, product);
  const Format format = matrix.first(pass.program).format;
  const bool in_bytes = is_quantized(format) && may_round;
  const uint32_t threads = pass.abilities.large_workgroup;
  const uint32_t cores = pass.abilities.cores;
  const uint32_t waves = ceil_div(all_outputs, cores * threads);
  product.height = std::min(round_up(ceil_div(all_outputs, cores * waves), kBandRows), threads);
  product.slices = std::min(
      {threads / product.height, ceil_div(product.inputs, kChunkColumns), in_bytes ? 64U : 32U});

  const uint32_t rows = product.rows * product.source_repeats;
  const uint32_t at_once = rows == 1 || product.routing != 0 ? 1 : kRowsAtOnce;
  const uint32_t depth = in_bytes && at_once == 1 ? 2 : 1;
  Kernel kernel{pass.abilities.integer_dot ? "multiply_rows.INTEGER_DOT" : "multiply_rows", threads,
                format_constants(format)};
  const uint32_t staged_chunks = (in_bytes ? 512 : 128) / at_once;
  kernel.constants.insert(kernel.constants.end(), {at_once, depth, staged_chunks, in_bytes});
  pass.commands.dispatch(
      kernel, {ceil_div(rows, at_once), ceil_div(product.outputs, product.height)}, product, work);
}

void multiply_slices(const Pass& pass, const Matrix& matrix, ProductArguments product,
                     uint32_t all_outputs, std::string_view name) {
  const Work work = prepare(pass, matrix, name, product);
  const Abilities& abilities = pass.abilities;
  const Format format = matrix.first(pass.program).format;
  const bool emulated = abilities.fragment == kEmulatedFragment;
  const uint32_t down = emulated || product.rows > abilities.fragment ? 2 : 1;
  const uint32_t depth = emulated ? 1 : (is_quantized(format) ? 4 : 2) / down;
  const uint32_t row_groups = ceil_div(product.rows, down * abilities.fragment);

  // As in multiply_rows, a workgroup for each core. Subgroups with the same outputs form a set.
  const uint32_t threads = std::min(abilities.large_workgroup, 512U);
  const uint32_t subgroups = threads / abilities.lanes, cores = abilities.cores;
  const uint32_t all_sets = ceil_div(all_outputs, abilities.lanes) * row_groups;
  const uint32_t sets = ceil_div(all_sets, cores * ceil_div(all_sets, cores * subgroups));
  product.slices = std::min(subgroups / sets, ceil_div(product.inputs, kChunkColumns));
  product.height = (product.slices == 1 ? subgroups : sets) * abilities.lanes;

  Kernel kernel{"multiply_slices.COOPERATIVE", threads, format_constants(format)};
  kernel.constants.insert(kernel.constants.end(), {abilities.fragment, down, depth});
  pass.commands.dispatch(kernel, {row_groups, ceil_div(product.outputs, product.height)}, product,
                         work);
}

struct TileShape {
  uint32_t threads, rows, outputs, subgroups_across;
};

// Large tiles load the least for each product, if there are enough of them to fill the device.
bool suits_large_tiles(const Abilities& abilities, uint32_t rows, uint32_t outputs) {
  return rows > kCosts.small_tile_rows &&
         ceil_div(rows, 128) * ceil_div(outputs, 128) >= abilities.cores / 2;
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
  Kernel kernel{fragment != 0 ? "multiply_tiles.COOPERATIVE" : "multiply_tiles", shape.threads,
                format_constants(matrix.first(pass.program).format)};
  kernel.constants.insert(kernel.constants.end(),
                          {shape.rows, shape.outputs, fragment, shape.subgroups_across});
  pass.commands.dispatch(kernel, {ceil_div(product.outputs, shape.outputs), tiles}, product, work);
}

// Each matrix's outputs follow the last one's. `product` lacks only what prepare() adds.
void multiply(const Pass& pass, const std::vector<Matrix>& matrices, ProductArguments product,
              const Staged& staged, std::string_view name, bool may_round = true) {
  uint32_t all_outputs = 0;
  for (const Matrix& matrix : matrices) all_outputs += matrix.outputs(pass.program);
  const bool sliced = product.rows > kRowsAtOnce && !pass.deterministic &&
                      pass.abilities.fragment != 0 &&
                      !suits_large_tiles(pass.abilities, product.rows, all_outputs);
  const bool tiled = product.rows > kCosts.untiled_rows && !pass.deterministic;
  if (sliced || tiled) stage(pass, staged, product);

  const TileShape shape = tile_shape(pass.abilities, product.rows, all_outputs);
  for (const Matrix& matrix : matrices) {
    if (&matrix != matrices.data()) pass.commands.overlap();
    if (sliced) {
      multiply_slices(pass, matrix, product, all_outputs, name);
    } else if (tiled) {
      multiply_tiles(pass, matrix, product, shape, ceil_div(product.rows, shape.rows), name);
    } else {
      multiply_rows(pass, matrix, product, all_outputs, name, may_round);
    }
    product.result += sizeof(float) * matrix.outputs(pass.program);
  }
}

bool follows_a_route(const Program& program, const Experts& op) {
  const auto place =
      std::ranges::find(program.ops, &op, [](const Op& any) { return std::get_if<Experts>(&any); });
  return std::holds_alternative<Route>(*std::prev(place));
}

std::string_view name_of(const Pass& pass, const Linear& op) {
  if (op.out == pass.program.logits) return "multiply: logits";
  if (op.gated) return "multiply: gated";
  if (op.residual) return op.in.width > 2 * op.out.width ? "multiply: down" : "multiply: residual";
  return op.parts.size() > 1 ? "multiply: parts" : "multiply";
}

}  // namespace

int64_t workspace_bytes(const Program&, const Linear& op, int64_t rows, int) {
  Workspace workspace{0};
  const Staged staged(workspace, rows, op.in.width);
  return static_cast<int64_t>(workspace.next);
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
  multiply(pass, matrices_of(pass.program, op), product,
           Staged(workspace, product.rows, product.inputs), name_of(pass, op), may_round);
}

void record(const Pass& pass, const Route& op) {
  pass.commands.dispatch({"route", pass.abilities.lanes, {static_cast<uint32_t>(op.logits.width)}},
                         {pass.rows(op.out).count},
                         RouteArguments{.logits = pass.address(op.logits),
                                        .expert_scales = pass.weights.floats(op.expert_scales),
                                        .routes = pass.address(op.out),
                                        .logits_stride = pass.stride(op.logits),
                                        .count = static_cast<uint>(op.count),
                                        .renormalize = op.renormalize,
                                        .first_held = static_cast<uint>(op.first_held),
                                        .held = op.held != 0 ? op.held : kMaxExperts},
                         {"route"});
}

void record(const Pass& pass, const Experts& op) {
  const uint32_t rows = pass.rows(op.in).count, count = op.routes.width / 2, choices = rows * count;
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
    if (follows_a_route(pass.program, op)) pass.commands.overlap();
    multiply(pass, {gate_and_up_of(*op.shared)}, shared_up, *memory.shared_inputs,
             "experts: shared");
  }
  const auto finish_shared = [&] {
    if (!op.shared) return;
    pass.commands.overlap();
    multiply(pass, {down_of(*op.shared)}, shared_down, *memory.shared_inputs, "experts: shared");
  };

  if (choices <= kCosts.untiled_choices || pass.deterministic) {
    up.routing = down.routing = pass.address(op.routes);
    multiply_rows(pass, gate_and_up_of(op), up, 2 * count * memory.hidden_width, "experts: gated");
    finish_shared();
    multiply_rows(pass, down_of(op), down, count * width, "experts: down");
  } else {
    const TileShape shape = tile_shape(pass.abilities, choices / experts, experts * width);
    const uint32_t tiles = choices / shape.rows + std::min(experts, choices);
    pass.commands.dispatch({"sort_choices", pass.abilities.large_workgroup}, {},
                           SortArguments{pass.address(op.routes), memory.tiles, memory.sorted,
                                         choices, count, experts, shape.rows, tiles},
                           {"experts: sort"});
    up.routing = down.routing = memory.tiles;
    pass.commands.overlap();
    stage(pass, memory.inputs, up);
    multiply_tiles(pass, gate_and_up_of(op), up, shape, tiles, "experts: gated");
    finish_shared();
    stage(pass, memory.staged_hidden, down);
    multiply_tiles(pass, down_of(op), down, shape, tiles, "experts: down");
  }
  const std::optional<Value> logit = op.shared ? std::optional(op.shared->logit) : std::nullopt;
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
