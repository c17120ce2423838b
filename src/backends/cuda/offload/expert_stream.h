#pragma once

#include <array>

#include "backends/common/hosted_experts.h"
#include "backends/cuda/kernels/products/product.h"
#include "backends/cuda/runtime.h"
#include "backends/cuda/step_data.h"

namespace lanner::cuda {

// Brings hosted experts to the card for a long step, a piece at a time. A stream of its own copies
// the host's strips ahead. The step's stream turns each piece into rows, packs those as at load,
// and multiplies the tiles of that piece's experts.
class ExpertStream {
 public:
  using Multiply = void (*)(Queue& queue, const Product& product, const Work& work);

  // 0 if the program hosts no experts.
  static int64_t device_bytes(const Program& program, const Limits& limits);

  // The hosts have loaded their weights.
  ExpertStream(const Program& program, const Limits& limits);
  ExpertStream(const ExpertStream&) = delete;
  ExpertStream& operator=(const ExpertStream&) = delete;
  ~ExpertStream();

  bool takes(int rows) const { return rows >= least_rows_; }

  // Starts the first copies of a step.
  void start(const Frame& frame);
  // For each of that step's stacks in turn. `product` is sorted, and lacks only its weights.
  void multiply(Queue& queue, Multiply launch, Product product, Work work);

 private:
  struct Slot {
    uint8_t* data;
    Event filled = make_event(), emptied = make_event();
  };

  void pin();
  double measure_link();
  void copy(const ExpertPiece& piece, uint8_t* to);
  void fetch(size_t index);
  void unpack(Queue& queue, const ExpertPiece& piece, Matrix& matrix);

  std::vector<HostedStack> stacks_;
  std::vector<Owner<void*, cudaHostUnregister>> pins_;
  Stream copies_ = make_stream();
  DeviceMemory memory_;
  std::array<Slot, kPiecesInFlight> slots_{};
  uint8_t *rows_, *packed_;
  ExpertOrder chosen_;  // only the tiles
  int least_rows_;

  std::vector<ExpertPiece> pieces_;  // of the step
  size_t next_ = 0;
};

}  // namespace lanner::cuda
