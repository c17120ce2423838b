// How a CudaKvStore's pages go to and from the host.

#include "backends/cuda/kernels/rows/page_moves.h"
#include "backends/cuda/owners.h"

namespace lanner::cuda {
namespace {

// It has a stream of its own, so that a copy runs beside a step.
class CudaStager final : public PageStager<uint8_t*> {
 public:
  explicit CudaStager(const Card& card) : queue_(stream_.get(), card, false) {}
  ~CudaStager() override { cudaStreamSynchronize(stream_.get()); }

 private:
  struct Buffer {
    PinnedMemory bytes = allocate_pinned(kBufferBytes);
    PinnedMemory moves = allocate_pinned(kMaxPieces * sizeof(ByteMove));
    Event done = make_event();
  };

  std::byte* memory_of(int buffer) override {
    return reinterpret_cast<std::byte*>(buffers_[buffer].bytes.get());
  }

  void start(CopyTo to, int buffer, std::span<const Staged> pieces) override {
    const Buffer& own = buffers_[buffer];
    auto* const moves = reinterpret_cast<ByteMove*>(own.moves.get());
    int count = 0;
    for (const auto& [piece, at] : pieces) {
      uint8_t* const staged = own.bytes.get() + at;
      moves[count++] = to == CopyTo::Host ? ByteMove{piece.device, staged, piece.bytes}
                                          : ByteMove{staged, piece.device, piece.bytes};
    }
    launch_byte_moves(queue_, {moves, count});
    check(cudaEventRecord(own.done.get(), stream_.get()), "copying pages");
  }

  void finish(int buffer) override {
    check(cudaEventSynchronize(buffers_[buffer].done.get()), "copying pages");
  }

  Stream stream_ = make_stream();
  Queue queue_;
  std::array<Buffer, 2> buffers_;
};

}  // namespace

void CudaKvStore::copy_pages(CopyTo to, std::span<const PageCopy> copies) {
  check(cudaSetDevice(card_.index), "choosing the GPU");
  if (!stager_) stager_ = std::make_unique<CudaStager>(card_);
  stager_->copy(to, pieces_of<uint8_t*>(copies, [&](const PageCopy& copy, const auto& add) {
                  for (const auto& [pool, first, page_bytes] : strips_) {
                    if (pool == copy.pool) add(first + copy.page * page_bytes, page_bytes);
                  }
                }));
}

}  // namespace lanner::cuda
