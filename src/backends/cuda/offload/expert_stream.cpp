#include "backends/cuda/offload/expert_stream.h"

#include <algorithm>
#include <utility>

#include "backends/cuda/kernels/weights/pack.h"
#include "backends/cuda/kernels/weights/packings.h"
#include "backends/cuda/kernels/weights/streaming.h"
#include "backends/cuda/weights.h"
#include "base/error.h"
#include "base/log.h"

namespace lanner::cuda {
namespace {

constexpr int kAlignment = 256;

// Whole sectors, so that no two warps write to one.
int64_t pitch_of(const HostedStack& stack) { return round_up(stack.layout.planes.row_bytes, 32); }

PackedSize packed_size(const HostedStack& stack, int experts) {
  return {packing_for(stack.encoding, false), stack.sources, stack.rows, stack.columns, experts};
}

struct Sizes {
  int64_t slot = 0, rows = 0, packed = 0, tiles = 0;

  Sizes(std::span<const HostedStack> stacks, const Limits& limits) {
    const auto hold = [](int64_t& size, int64_t bytes) {
      size = std::max(size, round_up(bytes, kAlignment));
    };
    for (const HostedStack& stack : stacks) {
      const PackedSize size = packed_size(stack, stack.experts_in_piece);
      hold(slot, stack.most_piece_bytes());
      hold(rows, stack.most_piece_rows() * pitch_of(stack));
      hold(packed, round_up(size.data_bytes(), kAlignment) + size.block_scales_bytes());
      // A row chooses an expert at most once, and a tile has 8 slots or more.
      const int most_rows = std::max(limits.rows, limits.outputs);
      hold(tiles, int64_t{sizeof(ExpertTile)} * stack.experts_in_piece * ceil_div(most_rows, 8) +
                      kAlignment);
    }
  }

  int64_t total() const { return kPiecesInFlight * slot + rows + packed + tiles; }
};

}  // namespace

int64_t ExpertStream::device_bytes(const Program& program, const Limits& limits) {
  return Sizes(hosted_stacks(program), limits).total();
}

ExpertStream::ExpertStream(const Program& program, const Limits& limits)
    : stacks_(hosted_stacks(program)) {
  const Sizes sizes(stacks_, limits);
  memory_ = allocate_device(sizes.total(), "streamed experts");
  uint8_t* next = memory_.get();
  const auto take = [&](int64_t bytes) { return std::exchange(next, next + bytes); };
  for (Slot& slot : slots_) slot.data = take(sizes.slot);
  rows_ = take(sizes.rows);
  packed_ = take(sizes.packed);
  chosen_.tile_count = reinterpret_cast<int*>(take(kAlignment));
  chosen_.tiles = reinterpret_cast<ExpertTile*>(next);
  pin();
  least_rows_ = least_streamed_rows(program, limits, measure_link());
}

ExpertStream::~ExpertStream() { cudaStreamSynchronize(copies_.get()); }

// Without that the driver still copies, through a buffer of its own.
void ExpertStream::pin() {
  for (const std::span<const std::byte> allocation : host_allocations(stacks_)) {
    void* first = const_cast<std::byte*>(allocation.data());
    const cudaError_t status = cudaHostRegister(first, allocation.size(), cudaHostRegisterDefault);
    if (status != cudaSuccess) {
      cudaGetLastError();
      return log_warning(
          str("long prompts are slower, since the CPU's experts cannot be pinned: {}",
              cudaGetErrorString(status)));
    }
    pins_.emplace_back(first);
  }
}

// The last layer is the one that is left unpinned if any is.
double ExpertStream::measure_link() {
  const HostedStack& stack = stacks_.back();
  const ExpertPiece piece{&stack, 0, stack.experts_in_piece};
  const double seconds = least_seconds(4, [&] {
    copy(piece, slots_[0].data);
    check(cudaStreamSynchronize(copies_.get()), "streaming experts");
  });
  return static_cast<double>(stack.sources * piece.source_bytes()) / seconds;
}

void ExpertStream::copy(const ExpertPiece& piece, uint8_t* to) {
  const int64_t bytes = piece.source_bytes();
  for (int i = 0; i < piece.stack->sources; ++i) {
    check(cudaMemcpyAsync(to + i * bytes, piece.source(i), bytes, cudaMemcpyHostToDevice,
                          copies_.get()),
          "streaming experts");
  }
}

void ExpertStream::fetch(size_t index) {
  if (index >= pieces_.size()) return;
  const Slot& slot = slots_[index % slots_.size()];
  check(cudaStreamWaitEvent(copies_.get(), slot.emptied.get()), "streaming experts");
  copy(pieces_[index], slot.data);
  check(cudaEventRecord(slot.filled.get(), copies_.get()), "streaming experts");
}

void ExpertStream::start(const Frame& frame) {
  pieces_ =
      pieces_of_step(stacks_, frame.step->pass, takes(frame.all.count), takes(frame.picked.count));
  next_ = 0;
  for (size_t i = 0; i < slots_.size(); ++i) fetch(i);
}

// Leaves `matrix` as if the experts before the piece's lay before it.
void ExpertStream::unpack(Queue& queue, const ExpertPiece& piece, Matrix& matrix) {
  const HostedStack& stack = *piece.stack;
  const HostMatrix host = stack.matrix(0);
  const Slot& slot = slots_[next_ % slots_.size()];
  Planes planes = stack.layout.planes;
  planes.row_bytes = pitch_of(stack);
  const int64_t expert_bytes = host.padded_rows * planes.row_bytes;

  check(cudaStreamWaitEvent(queue.stream(), slot.filled.get()), "streaming experts");
  launch_strips_to_rows(queue,
                        {.layout = stack.layout,
                         .lanes = host.lanes,
                         .strips = stack.sources * piece.count * host.padded_rows / host.lanes,
                         .in = slot.data,
                         .out = rows_,
                         .pitch = static_cast<int>(planes.row_bytes)});
  check(cudaEventRecord(slot.emptied.get(), queue.stream()), "streaming experts");

  const PackedSize size = packed_size(stack, piece.count);
  uint8_t* scales = packed_ + round_up(size.data_bytes(), kAlignment);
  // What a product reads past the end has to be finite, whatever piece was here before.
  const auto clear = [&](uint8_t* first, int64_t used, int64_t bytes) {
    if (used == bytes) return;
    check(cudaMemsetAsync(first + used, 0, bytes - used, queue.stream()), "streaming experts");
  };
  clear(packed_, piece.count * size.expert_bytes(), size.data_bytes());
  clear(scales, 4 * piece.count * size.expert_scale_words(), size.block_scales_bytes());
  launch_pack(
      queue, {.format = stack.encoding.format,
              .planes = planes,
              .sources = {rows_, stack.sources == 2 ? rows_ + piece.count * expert_bytes : nullptr},
              .rows = stack.sources * stack.rows,
              .columns = stack.columns,
              .tiles = size.tiles,
              .chunks = size.chunks,
              .packing = size.packing,
              .out = packed_,
              .block_scales = reinterpret_cast<uint32_t*>(scales),
              .block_stride = size.block_stride(),
              .experts = piece.count,
              .expert_bytes = expert_bytes,
              .from_strips = true});
  matrix.data = packed_ - piece.first * size.expert_bytes();
  matrix.block_scales =
      reinterpret_cast<const uint32_t*>(scales) - piece.first * size.expert_scale_words();
}

void ExpertStream::multiply(Queue& queue, Multiply launch, Product product, Work work) {
  const ExpertOrder all = product.order;
  product.order.tile_count = chosen_.tile_count;
  product.order.tiles = chosen_.tiles;
  for (bool is_last = false; !is_last; ++next_) {
    const ExpertPiece& piece = pieces_[next_];
    is_last = piece.is_last();
    launch_choose_tiles(queue, {all, chosen_, piece.first, piece.first + piece.count});
    unpack(queue, piece, product.parts[0]);
    const double share = static_cast<double>(piece.count) / piece.stack->experts;
    queue.fence();
    launch(queue, product, {work.name, share * work.bytes, share * work.operations});
    // Last, since a copy from memory that is not pinned holds up this thread.
    fetch(next_ + slots_.size());
  }
}

}  // namespace lanner::cuda
