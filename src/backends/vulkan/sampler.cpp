#include "backends/vulkan/sampler.h"

#include <algorithm>

#include "base/sizes.h"

namespace lanner::vulkan {
namespace {

static_assert(kTopLogprobs == kMaxTopLogprobs);

enum Piece : uint8_t { kLastSampledTokens, kCounts, kAdjusted, kRuns };

std::array<int64_t, 4> piece_sizes(const Limits& limits, int64_t vocabulary) {
  return {int64_t{4} * limits.sequences, 4 * vocabulary * limits.sequences,
          4 * vocabulary * limits.outputs,
          int64_t{sizeof(RunSummary)} * ceil_div(vocabulary, kRunTokens) * limits.outputs};
}

}  // namespace

int64_t Sampler::device_bytes(const Limits& limits, int vocabulary) {
  return Memory::bytes_for(piece_sizes(limits, vocabulary));
}

Sampler::Sampler(Context& context, const Limits& limits, int vocabulary)
    : device_(context.device), vocabulary_(vocabulary), outputs_(limits.outputs) {
  const auto sizes = piece_sizes(limits, vocabulary);
  memory_ = Memory(device_, Where::Device, sizes, "sampling");
  for (Transfers& transfers : transfers_) {
    transfers.results =
        Memory(device_, Where::Host, outputs_ * int64_t{sizeof(SampledOutput)}, "sampling");
  }
  Commands commands(context);
  commands.begin();
  for (const Piece piece : {kLastSampledTokens, kCounts})
    commands.clear(memory_[piece], sizes[piece]);
  commands.end();
  commands.submit_to_wait();
  commands.wait();
}

Address Sampler::last_sampled() const { return memory_[kLastSampledTokens].address; }

void Sampler::replace_counts(Commands& commands, Transfers& transfers, const Step& step) {
  const int64_t bytes = int64_t{4} * vocabulary_;
  const int64_t histories = std::ranges::count_if(
      step.outputs, [](const StepOutput& output) { return !output.history.empty(); });
  transfers.counts = Memory(device_, Where::Host, std::vector(histories, bytes), "penalty counts");
  size_t next = 0;
  for (const StepOutput& output : step.outputs) {
    if (output.history.empty()) continue;
    const Place& place = transfers.counts[next++];
    const std::span counts(reinterpret_cast<uint32_t*>(place.mapped), vocabulary_);
    std::ranges::fill(counts, 0);
    for (int i = 0; i < std::ssize(output.history); ++i) {
      uint32_t& count = counts[output.history[i]];
      count = i < output.prompt_tokens ? count | kInPrompt : count + 1;
    }
    commands.copy(place, memory_[kCounts] + bytes * step.sequences[output.sequence].slot, bytes);
  }
}

Address Sampler::copy_masks(Transfers& transfers, std::span<const TokenMask> masks) const {
  if (std::ranges::all_of(masks, &TokenMask::empty)) return 0;
  const int64_t words = ceil_div(vocabulary_, 32);
  if (transfers.masks.empty()) {
    transfers.masks = Memory(device_, Where::Host, 4 * words * outputs_, "token masks");
  }
  auto* row = reinterpret_cast<uint32_t*>(transfers.masks[0].mapped);
  for (const TokenMask& mask : masks) {
    uint32_t* rest = std::copy_n(mask.begin(), std::min(std::ssize(mask), words), row);
    std::fill(rest, row + words, mask.empty() ? ~0U : 0);
    row += words;
  }
  return transfers.masks[0].address;
}

void Sampler::record(Commands& commands, int flight, const Step& step, const Frame& frame,
                     Address logits, std::span<const TokenMask> masks) {
  Transfers& transfers = transfers_[flight];
  replace_counts(commands, transfers, step);
  const SampleArguments arguments{.logits = logits,
                                  .adjusted = memory_[kAdjusted].address,
                                  .outputs = frame.outputs,
                                  .runs = memory_[kRuns].address,
                                  .counts = memory_[kCounts].address,
                                  .last_sampled = last_sampled(),
                                  .results = transfers.results[0].address,
                                  .masks = copy_masks(transfers, masks),
                                  .vocabulary = vocabulary_};
  const uint32_t outputs = frame.picked.count;
  commands.dispatch({"scan_logits", 4 * device_.abilities().lanes},
                    {ceil_div(vocabulary_, kRunTokens), outputs}, arguments,
                    {"scan logits", 4.0 * outputs * vocabulary_});
  commands.dispatch({"pick_token", device_.abilities().large_workgroup}, {1, outputs}, arguments,
                    {"pick token"});
}

void Sampler::collect(int flight, const Step& step, std::vector<OutputResult>& results) const {
  const auto* sampled =
      reinterpret_cast<const SampledOutput*>(transfers_[flight].results[0].mapped);
  results.resize(step.outputs.size());
  for (size_t i = 0; i < results.size(); ++i) {
    OutputResult& result = results[i];
    result.token = static_cast<Token>(sampled[i].token);
    result.logprob = sampled[i].logprob;
    result.top.resize(std::clamp<int64_t>(step.outputs[i].top_logprobs, 0, vocabulary_));
    for (size_t rank = 0; rank < result.top.size(); ++rank) {
      result.top[rank] = {static_cast<Token>(sampled[i].top_tokens[rank]),
                          sampled[i].top_logprobs[rank]};
    }
  }
}

}  // namespace lanner::vulkan
