#include "backends/cuda/plan/plan.h"

#include <utility>

#include "base/error.h"
#include "program/op_description.h"

namespace lanner::cuda {

Allocations Plan::nowhere(const Card& card) {
  // Not null, which would read as "absent".
  auto* somewhere = reinterpret_cast<uint8_t*>(uintptr_t{1} << 32);
  return {.weights = somewhere,
          .scratch = somewhere,
          .kv = somewhere,
          .states = somewhere,
          .card = card};
}

Plan::Plan(const Program& program, const Limits& limits, const Allocations& memory)
    : program_(program),
      limits_(limits),
      memory_(memory),
      weights_(program, limits.compact_weights, memory.weights),
      scratch_(program, limits, weights_, memory.scratch, memory.scratch_offsets) {
  place_caches();
  for (const NamedValue& input : program.inputs) inputs.push_back(scratch_.floats(input.value));
  for (const auto [first, end] : pass_ranges(program)) {
    const size_t first_stage = first_unbroken_ = stages.size();
    for (int index = first; index < end; ++index) {
      scratch_.move_to(index);
      next_op_ = index + 1 == end ? nullptr : &program.ops[index + 1];
      std::visit([this](const auto& typed) { add(typed); }, program.ops[index]);
    }
    scratch_.move_to(end);
    const std::optional<Value> logits = program.logits_of(static_cast<int>(passes.size()));
    passes.push_back({first_stage, stages.size(), first_unbroken_, scratch_.floats(logits)});
  }
  for (const NamedValue& output : program.outputs) outputs.push_back(scratch_.floats(output.value));
}

void Plan::add(const Embed& op) {
  const Lookup planned{.table = weights_.matrix({.weight = op.table}),
                       .width = op.out.width,
                       .slot_words = memory_.slot_words,
                       .by = op.by,
                       .scale = op.scale,
                       .out = scratch_.floats(op.out)};
  const Rows kind = scratch_.rows_of(op.out);
  stages.push_back({kind, [=](Queue& queue, const Frame& frame, int rows) {
                      Lookup lookup = planned;
                      lookup.rows = frame.rows(kind).info;
                      launch_lookup(queue, lookup, rows);
                    }});
}

void Plan::add(const Splice& op) {
  const RowSplice planned{.in = scratch_.floats(op.in),
                          .out = scratch_.floats(op.out),
                          .width = op.out.width,
                          .first = op.first,
                          .adds = op.adds};
  const Rows kind = scratch_.rows_of(op.out);
  stages.push_back({kind, [=](Queue& queue, const Frame& frame, int rows) {
                      RowSplice splice = planned;
                      splice.rows = frame.rows(kind).info;
                      launch_row_splice(queue, splice, rows);
                    }});
}

void Plan::add_row_map(RowMap map, const Value& out, const char* name, bool picks) {
  if (map.norm.on && out.width > kMaxNormWidth) {
    fail("the CUDA backend normalizes rows of at most {}, not {}", kMaxNormWidth, out.width);
  }
  map.width = out.width;
  map.out = scratch_.target(out, Scratch::Writes::AnyOperand, true);
  stages.push_back({scratch_.rows_of(out), [=](Queue& queue, const Frame& frame, int rows) {
                      RowMap sized = map;
                      sized.out.operand = sized_for(map.out.operand, rows, false);
                      if (picks) sized.picks = frame.picked.info;
                      launch_row_map(queue, sized, rows, name);
                    }});
}

void Plan::add(const Norm& op) {
  const Repeat* repeat = std::exchange(repeat_, nullptr);
  const bool rms = op.spec.kind == NormSpec::Kind::Rms;
  if (rms && !op.spec.bias && op.group == op.in.width && op.group <= kMaxNormWidth) {
    return add_row_map({.in = scratch_.floats(op.in), .norm = scratch_.norm(op.spec)}, op.out,
                       "norm");
  }
  const GroupNorm norm{.in = scratch_.floats(op.in),
                       .out = plain_target(op.out),
                       .group = op.group,
                       .groups = op.in.width / op.group,
                       .centered = !rms,
                       .own_gains = op.own_gains,
                       .epsilon = op.spec.epsilon,
                       .gain = weights_.vector(op.spec.gain),
                       .bias = weights_.vector(op.spec.bias),
                       .source = repeat ? repetition_of(*repeat) : Repetition{}};
  stages.push_back({scratch_.rows_of(op.out), [=](Queue& queue, const Frame&, int rows) {
                      GroupNorm sized = norm;
                      sized.out.operand = sized_for(norm.out.operand, rows, false);
                      launch_group_norm(queue, sized, rows);
                    }});
}

void Plan::add(const Activate& op) {
  add_row_map({.in = scratch_.floats(op.in),
               .curve = curve_of(op.activation),
               .up = scratch_.floats(op.up)},
              op.out, "activate");
}

void Plan::add(const Combine& op) {
  RowMap map{
      .in = scratch_.floats(op.a), .one_up = op.b && op.b->width < op.a.width, .scale = op.scale};
  (op.kind == Combine::Kind::Add ? map.residual : map.up) = scratch_.floats(op.b);
  add_row_map(map, op.out, "combine");
}

void Plan::add(const PickRows& op) {
  add_row_map({.in = scratch_.floats(op.in)}, op.out, "pick rows", true);
}

void Plan::add(const Pool& op) {
  const RowMean planned{
      .in = scratch_.floats(op.in), .out = scratch_.floats(op.out), .width = op.out.width};
  stages.push_back({Rows::Picked, [=](Queue& queue, const Frame& frame, int rows) {
                      RowMean mean = planned;
                      mean.picks = frame.picked.info;
                      launch_row_mean(queue, mean, rows);
                    }});
}

void Plan::add(const NormResidual& op) {
  add_row_map({.in = scratch_.floats(op.in),
               .norm = scratch_.norm(op.spec),
               .residual = scratch_.floats(op.residual),
               .scale = op.scale},
              op.out, "norm and residual");
}

}  // namespace lanner::cuda
