#pragma once

#include <functional>
#include <vector>

#include "program/limits.h"
#include "program/partner.h"
#include "program/program.h"

// What the GPU backends share of streaming the weights of an Experts op that is `hosted`.

namespace lanner {

// A layer's gates with their ups, or its downs. They cross in pieces of whole experts, and a piece
// has the gates of its experts and then their ups.
struct HostedStack {
  HostedStack(const Program& program, const Experts& op, bool is_down);

  // Only once the host has loaded its weights.
  HostMatrix matrix(int source) const { return host->matrix(first_part + source); }
  int64_t expert_bytes() const { return matrix(0).padded_rows * layout.planes.row_bytes; }

  // Bounds that hold for any host.
  int64_t most_piece_rows() const;
  int64_t most_piece_bytes() const { return most_piece_rows() * layout.planes.row_bytes; }

  std::shared_ptr<ExpertHost> host;
  int first_part, sources;  // of gate, up and down
  Encoding encoding;
  int rows, columns;  // of one expert of one source
  StripLayout layout;
  int experts, experts_in_piece;
  Rows kind;
  int pass;
};

// In the order that they are multiplied.
std::vector<HostedStack> hosted_stacks(const Program& program);

// The memory that they lie in.
std::vector<std::span<const std::byte>> host_allocations(std::span<const HostedStack> stacks);

struct ExpertPiece {
  const HostedStack* stack;
  int first, count;

  bool is_last() const { return first + count == stack->experts; }
  int64_t source_bytes() const { return count * stack->expert_bytes(); }
  const std::byte* source(int i) const {
    return stack->matrix(i).data + first * stack->expert_bytes();
  }
};

// What a step streams, in order, if its ops of each kind of rows do or do not stream.
std::vector<ExpertPiece> pieces_of_step(std::span<const HostedStack> stacks, int pass,
                                        bool streams_all, bool streams_picked);

// So many pieces are on the device or on their way. The copies then go on while other ops run.
inline constexpr int kPiecesInFlight = 3;

// Whether LANNER_STREAM_ROWS leaves streaming on.
bool may_stream_experts();

// Of the fastest of a few runs.
double least_seconds(int runs, const std::function<void()>& run);

// The fewest rows for which the host takes longer to run a layer's experts than the link does to
// carry them. It times the host on the program's first hosted layer.
int least_streamed_rows(const Program& program, const Limits& limits, double link_bytes_per_second);

}  // namespace lanner
