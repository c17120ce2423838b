#include "backends/vulkan/sampler.h"

#include <algorithm>

#include "backends/common/gpu_sampling.h"
#include "base/sizes.h"

namespace lanner::vulkan {

static_assert(kTopLogprobs == kMaxTopLogprobs && kInPrompt == kPromptBit);
static_assert(kSlotLastSampled == kLastSampledWord && kSlotAccepted == kAcceptedWord &&
              kSlotWordCount == kSlotWords && sizeof(MovingRowInfo) == sizeof(MovingRow));

// Each slot's penalty counts, each output's adjusted logits, and the summaries of their runs.
std::array<int64_t, 3> Sampler::arena_sizes(const Limits& limits, int64_t vocabulary) {
  return {4 * vocabulary * limits.sequences, 4 * vocabulary * limits.outputs,
          int64_t{sizeof(RunSummary)} * ceil_div(vocabulary, kRunTokens) * limits.outputs};
}

Sampler::Sampler(Context& context, const Limits& limits, int vocabulary, const Memory& scratch,
                 size_t first_arena)
    : device_(context.device),
      vocabulary_(vocabulary),
      outputs_(limits.outputs),
      counts_(scratch[first_arena]),
      adjusted_(scratch[first_arena + 1]),
      runs_(scratch[first_arena + 2]),
      slot_words_(device_, Where::Device, int64_t{4} * kSlotWords * limits.sequences, "sampling") {
  Commands commands(context);
  commands.begin();
  commands.clear(slot_words_[0], int64_t{4} * kSlotWords * limits.sequences);
  commands.end();
  commands.submit_to_wait();
  commands.wait();
}

Sampler::Transfers Sampler::make_transfers() const {
  return {Memory(device_, Where::Host, outputs_ * int64_t{sizeof(SampledOutput)}, "sampling")};
}

void Sampler::replace_counts(Commands& commands, Transfers& transfers, const Step& step) const {
  const int64_t bytes = int64_t{4} * vocabulary_;
  const int64_t histories = std::ranges::count_if(
      step.outputs, [](const StepOutput& output) { return !output.history.empty(); });
  transfers.counts = Memory(device_, Where::Host, std::vector(histories, bytes), "penalty counts");
  size_t next = 0;
  for (const StepOutput& output : step.outputs) {
    if (output.history.empty()) continue;
    const Place& place = transfers.counts[next++];
    count_history(output, {reinterpret_cast<uint32_t*>(place.mapped), vocabulary_});
    commands.copy(place, counts_ + bytes * step.sequences[output.sequence].slot, bytes);
  }
}

Address Sampler::copy_masks(Transfers& transfers, std::span<const TokenMask> masks) const {
  if (allow_all_tokens(masks)) return 0;
  const int64_t words = ceil_div(vocabulary_, 32);
  if (transfers.masks.empty()) {
    transfers.masks = Memory(device_, Where::Host, 4 * words * outputs_, "token masks");
  }
  auto* row = reinterpret_cast<uint32_t*>(transfers.masks[0].mapped);
  for (const TokenMask& mask : masks) {
    expand_mask(mask, {row, row + words});
    row += words;
  }
  return transfers.masks[0].address;
}

void Sampler::record(Commands& commands, Transfers& transfers, const Step& step, const Frame& frame,
                     Address logits, std::span<const TokenMask> masks) const {
  replace_counts(commands, transfers, step);
  const Address results = transfers.results[0].address;
  record_picks(commands, frame, logits, copy_masks(transfers, masks), results);
  if (checks_drafts(step)) record_guesses(commands, frame, {.results = results}, "accept guesses");
}

void Sampler::start_round(Commands& commands, const Step& step, const Frame& frame,
                          int round) const {
  record_guesses(commands, frame, {.round = round, .stride = step.rounds_stay ? 0 : 1},
                 "start a round");
}

void Sampler::end_round(Commands& commands, const Transfers& transfers, const Frame& frame,
                        Address logits, int round) const {
  record_picks(commands, frame, logits, 0,
               transfers.results[0].address + sizeof(SampledOutput) * round * frame.picked.count);
}

void Sampler::record_guesses(Commands& commands, const Frame& frame, GuessArguments arguments,
                             std::string_view name) const {
  arguments.all = frame.all.infos;
  arguments.picked = frame.picked.infos;
  arguments.outputs = frame.outputs;
  arguments.places = frame.places;
  arguments.moving = frame.moving;
  arguments.slot_words = slot_words();
  arguments.rows = frame.all.count;
  arguments.picked_rows = frame.picked.count;
  const uint32_t threads = device_.abilities().lanes;
  commands.dispatch({"guesses", threads}, {ceil_div(frame.all.count, threads)}, arguments, {name});
}

void Sampler::record_picks(Commands& commands, const Frame& frame, Address logits, Address masks,
                           Address results) const {
  const SampleArguments arguments{.logits = logits,
                                  .adjusted = adjusted_.address,
                                  .outputs = frame.outputs,
                                  .runs = runs_.address,
                                  .counts = counts_.address,
                                  .slot_words = slot_words(),
                                  .results = results,
                                  .masks = masks,
                                  .vocabulary = vocabulary_};
  const uint32_t outputs = frame.picked.count;
  // A workgroup for each run would be bound by starting them.
  const Abilities& abilities = device_.abilities();
  const uint32_t runs = std::min(8U, abilities.large_workgroup / abilities.lanes);
  commands.dispatch({"scan_logits", runs * abilities.lanes},
                    {ceil_div(vocabulary_, runs * kRunTokens), outputs}, arguments,
                    {"scan logits", 4.0 * outputs * vocabulary_});
  commands.dispatch({"pick_token", abilities.large_workgroup}, {1, outputs}, arguments,
                    {"pick token"});
}

void Sampler::collect(const Transfers& transfers, const Step& step,
                      std::vector<OutputResult>& results) const {
  const auto top_of = [](const SampledOutput& sampled, size_t rank) {
    return TokenLogprob{static_cast<Token>(sampled.top_tokens[rank]), sampled.top_logprobs[rank]};
  };
  collect_samples(step, static_cast<int>(vocabulary_),
                  reinterpret_cast<const SampledOutput*>(transfers.results[0].mapped), top_of,
                  results);
}

}  // namespace lanner::vulkan
