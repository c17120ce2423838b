// Each moves a few words, so the launch is what it costs.

#include "backends/cuda/kernels/sampling/guesses.h"
#include "backends/cuda/kernels/values.cuh"

namespace lanner::cuda {
namespace {

constexpr int kThreads = 128;
static_assert(kMaxGuesses < 32);

// A warp for each output, and a lane for each row of its draft. The samples are in host memory, so
// they are read all at once.
__global__ void accept_kernel(const Acceptance p, Stamp stamp) {
  const int guesses = p.outputs[blockIdx.x].guesses, slot = p.outputs[blockIdx.x].slot;
  wait_for_inputs(stamp);
  if (guesses == 0) return;
  const int lane = lane_id(), own = blockIdx.x + min(lane, guesses);
  const Token sample = p.results[own].token;
  const bool is_right =
      lane < guesses && sample == known_token(p.slot_words, slot, p.picked[own + 1].token);
  const int accepted = __ffs(~__ballot_sync(kAllLanes, is_right)) - 1;
  if (lane != accepted) return;
  p.slot_words[slot * kSlotWords + kAcceptedWord] = accepted;
  p.slot_words[slot * kSlotWords + kLastSampledWord] = max(sample, 0);
}

LANNER_DEVICE int accepted_before(const RoundStart& p, const RowInfo& row) {
  return p.moving[row.row].is_unsettled ? p.slot_words[row.slot * kSlotWords + kAcceptedWord] : 0;
}

LANNER_DEVICE void move_row(const RoundStart& p, RowInfo& row) {
  const int by = p.round == 0 ? accepted_before(p, row) : p.stride;
  if (p.round > 0) row.token = kLastSampled;
  row.position += by, row.first_position += by, row.end_position += by;
  row.rope_time += by, row.rope_row += by, row.rope_column += by;
}

__global__ void round_start_kernel(const RoundStart p, Stamp stamp) {
  wait_for_inputs(stamp);
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < p.rows) {
    move_row(p, p.all[i]);
    const auto* later = reinterpret_cast<const RowPlaces*>(p.moving[i].places);
    if (later) p.places[i] = later[accepted_before(p, p.all[i]) + p.round * p.stride];
  }
  if (i < p.picked_rows) {
    move_row(p, p.picked[i]);
    p.outputs[i].position += p.round == 0 ? accepted_before(p, p.picked[i]) : 1;
    p.outputs[i].guess_word += p.round > 0;
  }
}

}  // namespace

void launch_acceptance(Queue& queue, const Acceptance& acceptance, int outputs) {
  queue.launch(accept_kernel, {dim3(outputs), 32}, acceptance, {"accept guesses"});
}

void launch_round_start(Queue& queue, const RoundStart& start) {
  queue.launch(round_start_kernel, {dim3(ceil_div(start.rows, kThreads)), kThreads}, start,
               {"start a round"});
  queue.fence();  // kernels read the tables before they wait for their inputs
}

}  // namespace lanner::cuda
