#include "backends/vulkan/offload/expert_stream.h"

#include <algorithm>
#include <bit>

#include "backends/vulkan/packing.h"
#include "base/sizes.h"

namespace lanner::vulkan {
namespace {

constexpr uint32_t kRepackThreads = 256;

uint32_t bands_of_expert(const HostedStack& stack) {
  return ceil_div(stack.sources * stack.rows, kBandRows);
}

int64_t packed_expert_bytes(const HostedStack& stack) {
  return bands_of_expert(stack) * band_bytes(stack.encoding, stack.columns);
}

struct PieceBytes {
  int64_t slot = 0, packed = 0;

  explicit PieceBytes(std::span<const HostedStack> stacks) {
    for (const HostedStack& stack : stacks) {
      slot = std::max(slot, round_up(stack.most_piece_bytes(), 256));
      packed = std::max(packed, round_up(stack.experts_in_piece * packed_expert_bytes(stack), 256));
    }
  }
};

}  // namespace

int64_t ExpertStream::device_bytes(const Program& program) {
  const PieceBytes bytes(hosted_stacks(program));
  return kPiecesInFlight * bytes.slot + bytes.packed;
}

ExpertStream::ExpertStream(Context& context, const Program& program, const Limits& limits)
    : stacks_(hosted_stacks(program)),
      copier_(context, stacks_, PieceBytes(stacks_).slot),
      packed_(context.device, Where::Device, PieceBytes(stacks_).packed, "streamed experts"),
      least_rows_(least_streamed_rows(program, limits, measure_link())) {
  for (const HostedStack& stack : stacks_) {
    if (!find_repacking(stack)) add_repacking(context, stack);
  }
}

const ExpertStream::Repacking* ExpertStream::find_repacking(const HostedStack& stack) const {
  const auto found = std::ranges::find_if(repackings_, [&](const Repacking& repacking) {
    return repacking.encoding == stack.encoding && repacking.columns == stack.columns;
  });
  return found == repackings_.end() ? nullptr : &*found;
}

void ExpertStream::add_repacking(Context& context, const HostedStack& stack) {
  Repacking added{stack.encoding, stack.columns, band_regions(stack.encoding, stack.columns)};
  std::vector<int64_t> sizes;
  for (const BandRegion& region : added.regions) {
    sizes.push_back(std::ssize(region.moves) * int64_t{sizeof(BitMove)});
  }
  const std::string_view what = "a table for streamed experts";
  added.moves = Memory(context.device, Where::Device, sizes, what);
  const Memory staging(context.device, Where::Host, sizes, what);
  Commands commands(context);
  commands.begin();
  for (size_t i = 0; i < sizes.size(); ++i) {
    std::ranges::copy(std::as_bytes(std::span(added.regions[i].moves)), staging[i].mapped);
    commands.copy(staging[i], added.moves[i], sizes[i]);
  }
  commands.end();
  commands.submit_to_wait();
  commands.wait();
  repackings_.push_back(std::move(added));
}

double ExpertStream::measure_link() {
  const HostedStack& stack = stacks_.front();
  const ExpertPiece piece{&stack, 0, stack.experts_in_piece};
  const double seconds = least_seconds(3, [&] {
    for (size_t slot = 0; slot < kPiecesInFlight; ++slot) copier_.start(slot, piece);
    for (size_t slot = 0; slot < kPiecesInFlight; ++slot) copier_.wait(slot);
  });
  return static_cast<double>(piece.source_bytes() * stack.sources * kPiecesInFlight) / seconds;
}

void ExpertStream::start(const Step& step, const Frame& frame) {
  pieces_ = pieces_of_step(stacks_, step.pass, takes(frame.all.count), takes(frame.picked.count));
}

// The device has finished all before this piece, so every other slot is free for those after it.
void ExpertStream::await(size_t index) {
  const size_t end = std::min(index + kPiecesInFlight, pieces_.size());
  for (size_t next = index == 0 ? 0 : index + kPiecesInFlight - 1; next < end; ++next) {
    copier_.start(next % kPiecesInFlight, pieces_[next]);
  }
  copier_.wait(index % kPiecesInFlight);
}

void ExpertStream::repack(Commands& commands, const ExpertPiece& piece, Address strips) const {
  const HostedStack& stack = *piece.stack;
  const Repacking& repacking = *find_repacking(stack);
  const uint32_t bands = bands_of_expert(stack), count = piece.count;
  for (size_t i = 0; i < repacking.regions.size(); ++i) {
    const BandRegion& region = repacking.regions[i];
    const uint32_t words = region.units * region.unit_words;
    if (words == 0) continue;
    commands.dispatch(
        {"repack", kRepackThreads}, {ceil_div(words, kRepackThreads), bands, count},
        RepackArguments{.source = strips,
                        .result = packed_[0].address + Address{4} * region.first_word,
                        .moves = repacking.moves[i].address,
                        .units = region.units,
                        .unit_words = region.unit_words,
                        .band_bytes = static_cast<uint>(band_bytes(stack.encoding, stack.columns)),
                        .rows = static_cast<uint>(stack.rows),
                        .row_bytes = static_cast<uint>(stack.layout.planes.row_bytes),
                        .expert_bytes = static_cast<uint>(stack.expert_bytes()),
                        .lane_shift = static_cast<uint>(
                            std::countr_zero(static_cast<uint>(stack.matrix(0).lanes))),
                        .has_up = stack.sources == 2,
                        .up_at = static_cast<uint>(piece.source_bytes())},
        {"experts: repack", 8.0 * words * bands * count});
  }
}

void ExpertStream::record(Commands& commands, const Experts& op, bool is_down,
                          const Multiply& multiply) {
  for (size_t index = 0; index < pieces_.size(); ++index) {
    const ExpertPiece& piece = pieces_[index];
    const HostedStack& stack = *piece.stack;
    if (stack.host != op.hosted->host || (stack.first_part == ExpertHost::kDown) != is_down)
      continue;
    commands.stamp({"wait for experts", static_cast<double>(stack.sources * piece.source_bytes())});
    commands.pause([this, index](const Step&) { await(index); });
    repack(commands, piece, copier_.place(index % kPiecesInFlight).address);
    multiply(piece, packed_[0].address - piece.first * packed_expert_bytes(stack));
  }
}

}  // namespace lanner::vulkan
