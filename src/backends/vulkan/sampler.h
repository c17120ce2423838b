#pragma once

#include <array>

#include "backends/vulkan/frame.h"
#include "backends/vulkan/runtime/commands.h"

namespace lanner::vulkan {

// Records the sampling shaders for one executor. They work in the scratch, and only the slots'
// words are the executor's own.
class Sampler {
 public:
  // One step's host memory. All but the results are made when they are needed.
  struct Transfers {
    Memory results, masks, counts;
  };

  // From `first_arena` on, `scratch` has arenas of at least the sizes below.
  Sampler(Context& context, const Limits& limits, int vocabulary, const Memory& scratch,
          size_t first_arena);
  static std::array<int64_t, 3> arena_sizes(const Limits& limits, int64_t vocabulary);

  Address slot_words() const { return slot_words_[0].address; }
  Transfers make_transfers() const;

  void record(Commands& commands, Transfers& transfers, const Step& step, const Frame& frame,
              Address logits, std::span<const TokenMask> masks) const;
  // For a step with rounds: what comes before and after each one's pass.
  void start_round(Commands& commands, const Step& step, const Frame& frame, int round) const;
  void end_round(Commands& commands, const Transfers& transfers, const Frame& frame, Address logits,
                 int round) const;
  void collect(const Transfers& transfers, const Step& step,
               std::vector<OutputResult>& results) const;

 private:
  void record_picks(Commands& commands, const Frame& frame, Address logits, Address masks,
                    Address results) const;
  void record_guesses(Commands& commands, const Frame& frame, GuessArguments arguments,
                      std::string_view name) const;
  void replace_counts(Commands& commands, Transfers& transfers, const Step& step) const;
  Address copy_masks(Transfers& transfers, std::span<const TokenMask> masks) const;

  const LogicalDevice& device_;
  uint32_t vocabulary_;
  int64_t outputs_;
  Place counts_, adjusted_, runs_;
  Memory slot_words_;
};

}  // namespace lanner::vulkan
