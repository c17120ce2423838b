#pragma once

#include <algorithm>

#include "backends/cuda/kernels/chunk.cuh"

#include "backends/cuda/kernels/values.cuh"

namespace lanner::cuda {

inline constexpr int kInputRowBytes = kChunkColumns * 2;

struct RingShape {
  int run;  // chunks of each tile in a stage
  int stage_bytes, stages;
};

constexpr RingShape ring_shape(int chunk_bytes, int tiles, int rows) {
  constexpr int kBytes = 7424;  // fifteen take half of a Hopper multiprocessor's memory
  const int one = tiles * chunk_bytes + rows * kInputRowBytes, run = 6 * one <= kBytes ? 2 : 1;
  return {run, run * one, std::clamp(kBytes / (run * one), 2, 8)};
}

// One warp's pass over some chunks of `Tiles` tiles, for up to `Rows` rows. Weights and inputs come
// through a ring of its own in shared memory, so it never waits for another warp.
//
// At 4 bits the loop is bound by instructions, so a stage is always whole: an odd last chunk is
// followed by whatever chunk lies next in memory, and zeros for its inputs.
template <Layout L, int Tiles, int Rows>
class Ring {
 public:
  static constexpr int kGroups = ceil_div(Rows, 8);

  LANNER_DEVICE Ring(uint8_t* memory, const uint8_t* matrix, int first_tile, int chunks_in_tile,
                     int first_chunk, int chunks)
      : memory_(memory), tile_stride_(chunks_in_tile * kChunkBytes), chunks_(chunks) {
    weights_ =
        matrix + int64_t{first_tile} * tile_stride_ + first_chunk * kChunkBytes + lane_id() * 16;
  }

  // source_row(i) is the operand's row for i < rows.
  template <class SourceRow>
  LANNER_DEVICE void find_inputs(const Operand& in, int first_chunk, int rows,
                                 SourceRow source_row) {
    input_stride_ = in.pitch * kChunkColumns;
#pragma unroll
    for (int i = 0; i < kInputCopies; ++i) {
      // Spare rows repeat the last. Source and ring swizzle by their own row numbers.
      const int local = input_line(i) % Rows, row = source_row(min(local, rows - 1));
      inputs_[i] = in.data + int64_t{first_chunk + input_line(i) / Rows} * input_stride_ +
                   row * kChunkColumns + ((lane_id() ^ local ^ row) & 7) * 8;
    }
  }

  // For the time before the inputs exist.
  LANNER_DEVICE void fetch_early() {
#pragma unroll 1
    for (int i = 0; i < kStages && i * kRun < chunks_; ++i) copy_weights(i * kStageBytes);
  }

  LANNER_DEVICE void start(bool fetched_early) {
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) {
      if (const int left = chunks_ - i * kRun; left > 0) {
        copy_inputs(i * kStageBytes, left);
        if (!fetched_early) copy_weights(i * kStageBytes);
      }
      commit_copies();
    }
  }

  LANNER_DEVICE void multiply(float (&sums)[Tiles][kGroups][4]) {
    int stage = 0;
#pragma unroll 1
    for (int beyond = chunks_ - kStages * kRun; beyond > -kStages * kRun; beyond -= kRun) {
      wait_for_copies<kStages - 1>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kRun; ++i) multiply_chunk(memory_ + stage, i, sums);
      __syncwarp();
      if (beyond > 0) {
        copy_weights(stage);
        copy_inputs(stage, beyond);
      }
      commit_copies();
      stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
    }
  }

 private:
  static constexpr int kChunkBytes = Chunk<L>::kBytes;
  static constexpr RingShape kShape = ring_shape(kChunkBytes, Tiles, Rows);
  static constexpr int kRun = kShape.run, kStageBytes = kShape.stage_bytes, kStages = kShape.stages;
  // A stage has the weights as [tile][run], then the inputs as [run][row].
  static constexpr int kInputsAt = Tiles * kRun * kChunkBytes;
  static constexpr int kInputCopies = ceil_div(kRun * Rows, 4);

  static LANNER_DEVICE int input_line(int copy) { return copy * 4 + lane_id() / 8; }

  static LANNER_DEVICE void multiply_chunk(const uint8_t* stage, int index,
                                           float (&sums)[Tiles][kGroups][4]) {
    uint32_t b[kGroups][2][4];
#pragma unroll
    for (int i = 0; i < kGroups * 2; ++i) {
      const int row = Rows == 1 ? 0 : lane_id() % 8, piece = (i % 2 * 4 + lane_id() / 8) ^ row;
      load_matrices(b[i / 2][i % 2], shared_address(stage) + kInputsAt + piece * 16 +
                                         (index * Rows + i / 2 * 8 + row) * kInputRowBytes);
    }
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      const Chunk<L> chunk(stage + (tile * kRun + index) * kChunkBytes);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        uint32_t a[4];
        chunk.decode(step, a);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const uint32_t* columns = b[group][step / 2] + step % 2 * 2;
          mma(sums[tile][group], a, columns[0], columns[1]);
        }
      }
    }
  }

  LANNER_DEVICE void copy_weights(int stage) {
    const uint32_t to = shared_address(memory_) + stage + lane_id() * 16;
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      copy_chunk_async<kRun * kChunkBytes, true>(to + tile * kRun * kChunkBytes,
                                                 weights_ + tile * tile_stride_);
    }
    weights_ += kRun * kChunkBytes;
  }

  // Through L1, since the block's other teams want the same inputs at the same moment. `left`
  // chunks have not been asked for yet.
  LANNER_DEVICE void copy_inputs(int stage, int left) {
    const uint32_t to = shared_address(memory_) + stage + kInputsAt + lane_id() * 16;
#pragma unroll
    for (int i = 0; i < kInputCopies; ++i) {
      if (kRun * Rows % 4 == 0 || input_line(i) < kRun * Rows) {
        copy16_async_cached(to + i * 512, inputs_[i], kRun == 1 || input_line(i) / Rows < left);
      }
      inputs_[i] += kRun * input_stride_;
    }
  }

  uint8_t* memory_;
  const uint8_t* weights_;
  const uint16_t* inputs_[kInputCopies];
  int tile_stride_, input_stride_, chunks_;
};

}  // namespace lanner::cuda
