#include "offload/offload.h"

#include <algorithm>

#include "base/error.h"
#include "base/sizes.h"
#include "program/op_description.h"

namespace lanner {
namespace {

// A streamed step takes about as long for few rows as for many. But its buffers push more experts
// to the CPU, which slows decoding, so longer steps may cost only one layer in so many.
constexpr int kMostStreamedRows = 4096, kLeastStreamedRows = 1024;
constexpr int kLayersForOneSpare = 16;

int count_expert_layers(const Program& program) {
  return static_cast<int>(std::ranges::count_if(program.ops, [&](const Op& op) {
    const auto* experts = std::get_if<Experts>(&op);
    return experts && !program.buffers[experts->out.buffer].in_head;
  }));
}

bool can_stream_experts(const Program& program, const Device& gpu) {
  return std::ranges::all_of(program.ops, [&](const Op& op) {
    const auto* experts = std::get_if<Experts>(&op);
    return !experts || program.buffers[experts->out.buffer].in_head ||
           (gpu.can_stream(program.weights[experts->gate.weight].encoding()) &&
            gpu.can_stream(program.weights[experts->down.weight].encoding()));
  });
}

}  // namespace

std::vector<Offload> list_offloads(const Program& program) {
  const int expert_layers = count_expert_layers(program);
  std::vector<Offload> offloads;
  for (int count = 0; count <= expert_layers; ++count) offloads.push_back({count});
  for (int count = 0; count < program.layers; ++count) offloads.push_back({expert_layers, count});
  return offloads;
}

std::vector<std::vector<Offload>> list_streaming_offloads(const Program& program,
                                                          const Offload& least, const Device& gpu) {
  // Whole layers on the CPU would set a prompt's pace anyway.
  if (least.expert_layers == 0 || least.trailing_layers || !can_stream_experts(program, gpu)) {
    return {};
  }
  const int all = count_expert_layers(program);
  std::vector<std::vector<Offload>> lists;
  for (int rows = kMostStreamedRows; rows >= kLeastStreamedRows; rows /= 2) {
    const int spare = rows == kLeastStreamedRows ? all : ceil_div(all, kLayersForOneSpare);
    std::vector<Offload>& list = lists.emplace_back();
    for (int count = least.expert_layers; count <= std::min(least.expert_layers + spare, all);
         ++count) {
      list.push_back({.expert_layers = count, .streamed_rows = rows});
    }
  }
  return lists;
}

size_t tail_start(const Program& program, const Offload& offload) {
  if (!offload.trailing_layers) return program.ops.size();
  const int first_layer = program.layers + 1 - *offload.trailing_layers;
  // Rows that the tail would pick at once are picked before they cross.
  const auto starts_tail = [&](const Op& op) {
    const std::optional<Value> out = value_written(op);
    return out && program.buffers[out->buffer].layer >= first_layer &&
           !std::holds_alternative<PickRows>(op);
  };
  return std::ranges::find_if(program.ops, starts_tail) - program.ops.begin();
}

std::string describe(const Program& program, const Offload& offload) {
  const int layers = program.layers;
  if (!offload.trailing_layers) {
    if (offload.expert_layers == 0) return "the token embeddings";
    return str("the experts of {} of {} layers", offload.expert_layers, layers);
  }
  const int count = *offload.trailing_layers;
  const std::string tail =
      count > 0 ? str("the last {} of {} layers and the head", count, layers) : "the head";
  return offload.expert_layers > 0 ? tail + ", with all experts" : tail;
}

}  // namespace lanner
