#include "backends/cuda/sampler.h"

#include "backends/common/gpu_sampling.h"
#include "backends/cuda/kernels/sampling/guesses.h"
#include "base/sizes.h"

namespace lanner::cuda {

static_assert(kInPrompt == kPromptBit);

Sampler::Transfers::Transfers(const Limits& limits, int vocabulary)
    : results(allocate_pinned(int64_t{sizeof(SampledOutput)} * limits.outputs)),
      masks(allocate_pinned(int64_t{4} * limits.outputs * mask_row_words(vocabulary))) {}

// Each output's adjusted logits, and then the summaries of its runs.
int64_t Sampler::working_bytes(const Limits& limits, int vocabulary) {
  return limits.outputs * (int64_t{sizeof(float)} * vocabulary +
                           int64_t{sizeof(RunSummary)} * ceil_div(vocabulary, kRunTokens));
}

int64_t Sampler::count_bytes(const Limits& limits, int vocabulary) {
  return int64_t{sizeof(TokenCount)} * limits.sequences * vocabulary;
}

Sampler::Sampler(const Limits& limits, int vocabulary, CudaScratch& scratch)
    : slot_words_(allocate_device(int64_t{4} * kSlotWords * limits.sequences, "sampling state")) {
  if (vocabulary > kMaxRuns * kRunTokens) {
    fail("the CUDA backend samples from at most {} tokens, not {}", kMaxRuns * kRunTokens,
         vocabulary);
  }
  planned_.vocabulary = vocabulary;
  planned_.adjusted = reinterpret_cast<float*>(scratch.arenas[CudaScratch::kSampling].get());
  planned_.runs =
      reinterpret_cast<RunSummary*>(planned_.adjusted + int64_t{limits.outputs} * vocabulary);
  planned_.counts =
      reinterpret_cast<TokenCount*>(scratch.arenas[CudaScratch::kPenaltyCounts].get());
  planned_.slot_words = reinterpret_cast<int32_t*>(slot_words_.get());
}

void Sampler::reset_counts(cudaStream_t stream, int slot, const StepOutput& output) const {
  std::vector<TokenCount> counts(planned_.vocabulary);
  count_history(output, counts);
  // A copy from pageable memory has read its source when it returns.
  check(cudaMemcpyAsync(planned_.counts + int64_t{slot} * planned_.vocabulary, counts.data(),
                        counts.size() * sizeof(TokenCount), cudaMemcpyHostToDevice, stream),
        "copying penalty counts");
}

const uint32_t* Sampler::copy_masks(std::span<const TokenMask> masks, const Transfers& transfers,
                                    int first_result) const {
  if (allow_all_tokens(masks)) return nullptr;
  const size_t words = mask_row_words(planned_.vocabulary);
  auto* first = reinterpret_cast<uint32_t*>(transfers.masks.get()) + first_result * words;
  uint32_t* row = first;
  for (const TokenMask& mask : masks) {
    row[0] = !mask.empty();
    if (!mask.empty()) expand_mask(mask, {row + 1, words - 1});
    row += words;
  }
  return first;
}

// The tables are the device's own copy, which only this changes.
void Sampler::start_round(Queue& queue, const Frame& frame, int round) const {
  launch_round_start(queue, {.all = const_cast<RowInfo*>(frame.all.info),
                             .picked = const_cast<RowInfo*>(frame.picked.info),
                             .outputs = const_cast<OutputInfo*>(frame.outputs),
                             .places = const_cast<RowPlaces*>(frame.places),
                             .moving = frame.moving,
                             .slot_words = slot_words(),
                             .rows = frame.all.count,
                             .picked_rows = frame.picked.count,
                             .round = round,
                             .stride = frame.step->rounds_stay ? 0 : 1});
}

void Sampler::launch(Queue& queue, const Frame& frame, Floats logits,
                     std::span<const TokenMask> masks, const Transfers& transfers,
                     int first_result) const {
  for (const StepOutput& output : frame.step->outputs) {
    if (output.history.empty()) continue;
    reset_counts(queue.stream(), frame.step->sequences[output.sequence].slot, output);
    queue.fence();
  }
  Sample sample = planned_;
  sample.logits = logits;
  sample.outputs = frame.outputs;
  sample.masks = copy_masks(masks, transfers, first_result);
  sample.results = reinterpret_cast<SampledOutput*>(transfers.results.get()) + first_result;
  launch_sample(queue, sample, frame.picked.count);
  if (!checks_drafts(*frame.step)) return;
  launch_acceptance(queue, {frame.picked.info, frame.outputs, sample.results, slot_words()},
                    frame.picked.count);
}

void Sampler::collect(const Step& step, const Transfers& transfers,
                      std::vector<OutputResult>& results) const {
  collect_samples(
      step, planned_.vocabulary, reinterpret_cast<const SampledOutput*>(transfers.results.get()),
      [](const SampledOutput& sampled, size_t rank) { return sampled.top[rank]; }, results);
}

}  // namespace lanner::cuda
