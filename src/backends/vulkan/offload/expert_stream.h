#pragma once

#include <functional>

#include "backends/vulkan/frame.h"
#include "backends/vulkan/offload/piece_copier.h"
#include "backends/vulkan/offload/repacking.h"

namespace lanner::vulkan {

// Brings hosted experts to the device for a long step, a piece at a time. The step pauses before
// each piece, for the host to wait for that one and to start copying a later one.
class ExpertStream {
 public:
  // 0 if the program hosts no experts.
  static int64_t device_bytes(const Program& program);

  // The hosts have loaded their weights.
  ExpertStream(Context& context, const Program& program, const Limits& limits);

  bool takes(int64_t rows) const { return rows >= least_rows_; }

  // Before a step is recorded or replayed, and after the last one's pauses.
  void start(const Step& step, const Frame& frame);

  // `weights` is where expert 0 would lie, were the piece's others before it.
  using Multiply = std::function<void(const ExpertPiece& piece, Address weights)>;
  // Records the arrival of each piece of a stack, and then has it multiplied.
  void record(Commands& commands, const Experts& op, bool is_down, const Multiply& multiply);

 private:
  // The table for rows of one encoding and length.
  struct Repacking {
    Encoding encoding;
    int columns;
    std::array<BandRegion, 2> regions;
    Memory moves;
  };

  const Repacking* find_repacking(const HostedStack& stack) const;
  void add_repacking(Context& context, const HostedStack& stack);
  double measure_link();
  void await(size_t index);
  void repack(Commands& commands, const ExpertPiece& piece, Address strips) const;

  std::vector<HostedStack> stacks_;
  PieceCopier copier_;
  Memory packed_;
  std::vector<Repacking> repackings_;
  int least_rows_;
  std::vector<ExpertPiece> pieces_;  // of the step
};

}  // namespace lanner::vulkan
