#include <algorithm>

#include "backends/cuda/offload/expert_stream.h"
#include "backends/cuda/plan/plan.h"
#include "base/error.h"
#include "program/partner.h"

namespace lanner::cuda {
namespace {

struct Columns {
  Floats floats;
  int width;
};

// Stops the pass until the host has answered.
struct HostStage {
  std::shared_ptr<Partner> partner;
  std::vector<Columns> in;
  int in_width;
  Columns out;
  float* pinned;

  void operator()(Queue& queue, const Frame& frame, int rows) const {
    const std::span<float> question(pinned, size_t(rows) * in_width);
    const std::span<float> answer(pinned + question.size(), size_t(rows) * out.width);
    float* next = pinned;
    for (const auto& [floats, width] : in) {
      copy_rows({next, in_width}, floats, width, rows, queue.stream());
      next += width;
    }
    check(cudaStreamSynchronize(queue.stream()), "running a step");
    partner->run(*frame.step, rows, question, answer);
    copy_rows(out.floats, {answer.data(), out.width}, out.width, rows, queue.stream());
    queue.fence();
  }
};

}  // namespace

void Plan::add(const Handoff& op) {
  const Rows kind = scratch_.rows_of(op.out);
  HostStage stage{.partner = op.partner,
                  .out = {scratch_.floats(op.out), op.out.width},
                  .pinned = memory_.pinned};
  for (const Value& value : op.in) {
    stage.in.push_back({scratch_.floats(value), value.width});
    stage.in_width += value.width;
  }
  if (!op.partner->on_device()) {
    pinned_floats = std::max(pinned_floats,
                             int64_t{scratch_.most_rows(op.out)} * (stage.in_width + op.out.width));
    first_unbroken_ = stages.size() + 1;
    return stages.push_back({kind, stage});
  }
  const Floats in = stage.in[0].floats, out = stage.out.floats;
  if (op.in.size() != 1 || op.in[0].offset != 0 || in.stride != out.stride) {
    fail("{} takes one whole value, as wide as its result", op.partner->name());
  }
  stages.push_back({kind, [=, partner = op.partner](Queue& queue, const Frame&, int rows) {
                      partner->enqueue(in.data, out.data, int64_t{rows} * in.stride,
                                       queue.stream());
                      queue.fence();
                    }});
}

void Plan::add_hosted(const Experts& op, Stage streamed) {
  add(Handoff{op.hosted->in, op.hosted->host, op.out});
  auto& launch = stages.back().launch;
  launch = [handed_off = std::move(launch), streamed = std::move(streamed.launch),
            stream = memory_.expert_stream](Queue& queue, const Frame& frame, int rows) {
    (stream->takes(rows) ? streamed : handed_off)(queue, frame, rows);
  };
}

}  // namespace lanner::cuda
