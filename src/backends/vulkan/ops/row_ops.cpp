#include <algorithm>

#include "backends/vulkan/ops/pass.h"
#include "backends/vulkan/packing.h"
#include "base/sizes.h"

namespace lanner::vulkan {
namespace {

constexpr uint32_t kThreads = 64;

// `arguments` has only what follows the norm.
void record_norm(const Pass& pass, Value in, const NormSpec& spec, uint32_t width, Value out,
                 NormArguments arguments) {
  arguments.source = pass.address(in), arguments.source_stride = pass.stride(in);
  arguments.result = pass.address(out), arguments.result_stride = pass.stride(out);
  arguments.gain = pass.weights.floats(spec.gain), arguments.bias = pass.weights.floats(spec.bias);
  arguments.width = width;
  arguments.centered = spec.kind == NormSpec::Kind::Layer;
  arguments.epsilon = spec.epsilon;
  const uint32_t threads = width <= 512 ? std::clamp(round_up(width, kThreads), kThreads, 128U)
                                        : std::min(512U, pass.abilities.large_workgroup);
  const bool has_operand = arguments.gate != 0 || arguments.residual != 0;
  pass.commands.dispatch({"norm", threads}, {pass.rows(out).count, out.width / width}, arguments,
                         {"norm", (has_operand ? 3 : 2) * pass.bytes(out)});
}

void record_pointwise(const Pass& pass, std::string_view name, Value a, std::optional<Value> b,
                      Value out, PointwiseArguments arguments) {
  arguments.rows = pass.rows(out).infos;  // lavapipe reads them even on a branch not taken
  arguments.a = pass.address(a);
  arguments.a_stride = pass.stride(a);
  arguments.b_stride = pass.stride(b);
  arguments.result = pass.address(out);
  arguments.width = out.width;
  pass.commands.dispatch({"pointwise", kThreads},
                         {pass.rows(out).count, ceil_div(arguments.width, 8 * kThreads)}, arguments,
                         {name, (b ? 3 : 2) * pass.bytes(out)});
}

uint shader_kind(Activation::Kind kind) {
  switch (kind) {
    case Activation::Kind::Silu: return kSilu;
    case Activation::Kind::Sigmoid: return kSigmoid;
    case Activation::Kind::ReluSquared: return kReluSquared;
    case Activation::Kind::SigmoidOfRoot: return kSigmoidOfRoot;
    case Activation::Kind::GeluTanh: return kGeluTanh;
    case Activation::Kind::GeluErf: return kGeluErf;
    case Activation::Kind::Softcap: return kSoftcap;
    case Activation::Kind::Clamp: return kClamp;
    case Activation::Kind::ClampedSwiglu: return kClampedSwiglu;
  }
  __builtin_unreachable();
}

uint shader_kind(Embed::By by) {
  switch (by) {
    case Embed::By::Token: return kByToken;
    case Embed::By::Position: return kByPosition;
    case Embed::By::Type: return kByType;
  }
  __builtin_unreachable();
}

}  // namespace

ActivationArguments arguments_of(const std::optional<Activation>& activation) {
  if (!activation) return {kIdentity};
  return {shader_kind(activation->kind), activation->limit, activation->alpha};
}

void record(const Pass& pass, const Embed& op) {
  pass.commands.dispatch(
      {"embed", 2 * kThreads, format_constants(pass.program.weights[op.table].encoding())},
      {pass.rows(op.out).count},
      EmbedArguments{.table = pass.weights.packed(matrix_of(op)),
                     .grid = pass.weights.grid(pass.program.weights[op.table].format),
                     .rows = pass.rows(op.out).infos,
                     .slot_words = pass.slot_words,
                     .result = pass.address(op.out),
                     .width = pass.stride(op.out),
                     .by = shader_kind(op.by),
                     .scale = op.scale},
      {"embed", pass.bytes(op.out)});
}

void record(const Pass& pass, const Splice& op) {
  const uint32_t width = op.out.width;
  pass.commands.dispatch({"splice", kThreads},
                         {pass.rows(op.out).count, ceil_div(width, 8 * kThreads)},
                         SpliceArguments{.source = pass.address(op.in),
                                         .rows = pass.rows(op.out).infos,
                                         .result = pass.address(op.out),
                                         .source_stride = pass.stride(op.in),
                                         .width = width,
                                         .first = static_cast<uint>(op.first),
                                         .adds = op.adds},
                         {"splice", 2 * pass.bytes(op.out)});
}

void record(const Pass& pass, const Norm& op) {
  record_norm(pass, op.in, op.spec, op.group, op.out,
              {.gain_step = op.own_gains ? op.group : 0U, .scale = 1});
}

void record(const Pass& pass, const NormResidual& op) {
  record_norm(pass, op.in, op.spec, op.in.width, op.out,
              {.residual = pass.address(op.residual),
               .residual_stride = pass.stride(op.residual),
               .scale = op.scale});
}

void record(const Pass& pass, const GatedNorm& op) {
  record_norm(pass, op.in, op.spec, op.group, op.out,
              {.gate = pass.address(op.gate),
               .gate_stride = pass.stride(op.gate),
               .scale = 1,
               .activation = arguments_of(op.activation)});
}

void record(const Pass& pass, const Activate& op) {
  record_pointwise(
      pass, "activate", op.in, op.up, op.out,
      {.factor = pass.address(op.up), .scale = 1, .activation = arguments_of(op.activation)});
}

void record(const Pass& pass, const Combine& op) {
  PointwiseArguments arguments{
      .one_factor = op.b && op.b->width < op.a.width, .scale = op.scale, .activation = {kIdentity}};
  (op.kind == Combine::Kind::Add ? arguments.addend : arguments.factor) = pass.address(op.b);
  record_pointwise(pass, "combine", op.a, op.b, op.out, arguments);
}

void record(const Pass& pass, const PickRows& op) {
  record_pointwise(pass, "pick rows", op.in, std::nullopt, op.out,
                   {.picks = 1, .scale = 1, .activation = {kIdentity}});
}

void record(const Pass& pass, const Pool& op) {
  const uint32_t width = op.out.width;
  pass.commands.dispatch({"pool", kThreads}, {pass.frame.picked.count, ceil_div(width, kThreads)},
                         PoolArguments{.source = pass.address(op.in),
                                       .rows = pass.frame.picked.infos,
                                       .result = pass.address(op.out),
                                       .source_stride = pass.stride(op.in),
                                       .width = width},
                         {"pool", pass.bytes(op.in)});
}

}  // namespace lanner::vulkan
