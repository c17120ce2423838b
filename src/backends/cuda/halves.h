#pragma once

#include <array>

#include "backends/cuda/plan/plan.h"

namespace lanner::cuda {

// Runs a large batch as two halves that take turns: some multiprocessors read one half's cache
// while the others multiply for the other half. The first is bound by memory and the second by the
// tensor cores, so together they take less than their sum.
//
//   products:   A0 | B0 | A1 | B1 | A2
//   attention:     | a0 | b0 | a1 | b1
class Halves {
 public:
  struct Half {
    Step step;
    int attending;  // the multiprocessors that its attention gets
    Frame frame;
  };
  using Cut = std::array<Half, 2>;

  static bool suit(const Program& program, const Limits& limits, const Card& card);
  // Both halves lie in the scratch of the whole, which must have so much.
  static int64_t scratch_bytes(const Program& program, const Limits& limits, const Card& card);

  Halves(const Program& program, const Limits& limits, Allocations memory, const Queue& queue);

  // Fills in all but the frames. False if the step is better run whole.
  bool cut(const Step& step, Cut& cut) const;
  // `queue` multiplies, and has all of the work behind it once this returns.
  void launch(Queue& queue, const Cut& cut);
  Floats logits(int half) const { return logits_[half]; }

 private:
  double cache_bytes(const Step& step) const;
  int share_for(const Step& attending, const Step& multiplying) const;

  Limits limits_;  // of a half
  // Over all layers: what a decode reads of each key, what the products read, and how long a row of
  // them takes one multiprocessor.
  double key_bytes_ = 0, weight_bytes_ = 0, row_seconds_ = 0;
  int turns_ = 0;  // of each half
  std::array<std::vector<Stage>, 2> stages_;
  std::array<Floats, 2> logits_;
  Stream stream_ = make_stream(true);
  Queue attention_;
  Event multiplied_ = make_event();
  std::array<Event, 2> attended_{make_event(), make_event()};
};

}  // namespace lanner::cuda
