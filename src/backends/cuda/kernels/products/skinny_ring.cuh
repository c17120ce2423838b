#pragma once

#include <algorithm>

#include "backends/cuda/kernels/values.cuh"
#include "backends/cuda/kernels/weights/chunk.cuh"

namespace lanner::cuda {

inline constexpr int kInputRowBytes = kChunkColumns * 2;

struct RingShape {
  int run;  // chunks of each tile in a stage
  int stage_bytes, stages;
};

// `long_stages` is for loops that are bound by their instructions, and so should start few copies.
constexpr RingShape ring_shape(int chunk_bytes, int tiles, int rows, bool general,
                               bool long_stages) {
  constexpr int kBytes = 7424;  // fifteen take half of a Hopper multiprocessor's memory
  const int one = tiles * chunk_bytes + rows * kInputRowBytes;
  const int run = long_stages ? 4 : (general ? rows == 1 : 6 * one <= kBytes) ? 2 : 1;
  const int room = kBytes / (run * one);
  // The general loop has a wait for each number of stages that it may be given.
  return {run, run * one, std::clamp(room, 2, !general ? 8 : room < 6 ? 4 : 6)};
}

// One warp's pass over some chunks of `Tiles` tiles, for up to `Rows` rows. Weights and inputs come
// through a ring of its own in shared memory, so it never waits for another warp.
//
// At 4 bits the loop is bound by instructions, so a fixed reader takes whole pairs: an odd last
// chunk is followed by whatever chunk lies next in memory, and zeros for its inputs.
template <class Reader, int Tiles, int Rows>
class Ring {
 public:
  static constexpr int kGroups = ceil_div(Rows, 8);

  LANNER_DEVICE Ring(uint8_t* memory, const Matrix& part, const ChunkRange& range,
                     const uint32_t* grid)
      : reader_(part, range, grid),
        shape_(ring_shape(reader_.chunk_bytes(), Tiles, Rows, Reader::kIsGeneral,
                          Reader::kLongStages && Rows == 1)),
        memory_(memory),
        tile_stride_(range.chunks_in_tile * reader_.chunk_bytes()),
        chunks_(range.chunks) {
    weights_ = part.data + int64_t{range.expert * part.tiles + range.tile} * tile_stride_ +
               range.first_chunk * reader_.chunk_bytes() + lane_id() * 16;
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
    for (int i = 0; i < shape_.stages && i * kRun < chunks_; ++i)
      copy_weights(i * shape_.stage_bytes);
  }

  LANNER_DEVICE void start(bool fetched_early) {
#pragma unroll 1
    for (int i = 0; i < shape_.stages; ++i) {
      if (const int left = chunks_ - i * kRun; left > 0) {
        copy_inputs(i * shape_.stage_bytes, left);
        if (!fetched_early) copy_weights(i * shape_.stage_bytes);
      }
      commit_copies();
    }
  }

  LANNER_DEVICE void multiply(float (&sums)[Tiles][kGroups][4]) {
    const int ahead = shape_.stages * kRun;
    int stage = 0;
#pragma unroll 1
    for (int beyond = chunks_ - ahead; beyond > -ahead; beyond -= kRun) {
      wait_for_oldest_stage();
      __syncwarp();
      const int left = beyond + ahead;
#pragma unroll(Reader::kIsFixed ? kRun : 1)
      for (int i = 0; i < (Reader::kIsFixed ? kRun : min(kRun, left)); ++i) {
        if (i == 2 && left <= 2) break;
        multiply_chunk(memory_ + stage, i, chunks_ - left + (Reader::kIsFixed ? i / 2 * 2 : i),
                       sums);
      }
      __syncwarp();
      if (beyond > 0) {
        copy_weights(stage);
        copy_inputs(stage, beyond);
      }
      commit_copies();
      stage = stage == (shape_.stages - 1) * shape_.stage_bytes ? 0 : stage + shape_.stage_bytes;
    }
  }

 private:
  static constexpr RingShape fixed_shape() {
    if constexpr (Reader::kIsGeneral) {
      return ring_shape(
          16, Tiles, Rows, true,
          Reader::kLongStages && Rows == 1);  // only its run is the same for any chunk
    } else {
      return ring_shape(Reader::chunk_bytes(), Tiles, Rows, false,
                        Reader::kLongStages && Rows == 1);
    }
  }
  static constexpr int kRun = fixed_shape().run;
  static constexpr int kInputCopies = ceil_div(kRun * Rows, 4);

  // A stage has the weights as [tile][run], then the inputs as [run][row].
  LANNER_DEVICE int inputs_at() const { return Tiles * kRun * reader_.chunk_bytes(); }

  static LANNER_DEVICE int input_line(int copy) { return copy * 4 + lane_id() / 8; }

  LANNER_DEVICE void wait_for_oldest_stage() const {
    if constexpr (Reader::kIsGeneral) {
      wait_for_copies<5>();
      if (shape_.stages <= 4) wait_for_copies<3>();
      if (shape_.stages <= 3) wait_for_copies<2>();
      if (shape_.stages <= 2) wait_for_copies<1>();
    } else {
      wait_for_copies<fixed_shape().stages - 1>();
    }
  }

  // `index` counts from the stage's first chunk, and `chunk` from the warp's.
  LANNER_DEVICE void multiply_chunk(const uint8_t* stage, int index, int chunk,
                                    float (&sums)[Tiles][kGroups][4]) const {
    uint32_t b[kGroups][2][4];
#pragma unroll
    for (int i = 0; i < kGroups * 2; ++i) {
      const int row = Rows == 1 ? 0 : lane_id() % 8, piece = (i % 2 * 4 + lane_id() / 8) ^ row;
      load_matrices(b[i / 2][i % 2], shared_address(stage) + inputs_at() + piece * 16 +
                                         (index * Rows + i / 2 * 8 + row) * kInputRowBytes);
    }
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      const auto weights =
          reader_.read(stage + (tile * kRun + index) * reader_.chunk_bytes(), chunk, tile);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        uint32_t a[4];
        weights.decode(step, a);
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
    const int bytes = kRun * reader_.chunk_bytes();
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      copy_chunk_async<true, Reader::kIsFixed>(to + tile * bytes, weights_ + tile * tile_stride_,
                                               bytes);
    }
    weights_ += bytes;
  }

  // Through L1, since the block's other teams want the same inputs at the same moment. `left`
  // chunks have not been asked for yet.
  LANNER_DEVICE void copy_inputs(int stage, int left) {
    const uint32_t to = shared_address(memory_) + stage + inputs_at() + lane_id() * 16;
#pragma unroll
    for (int i = 0; i < kInputCopies; ++i) {
      if (kRun * Rows % 4 == 0 || input_line(i) < kRun * Rows) {
        copy16_async_cached(to + i * 512, inputs_[i], kRun == 1 || input_line(i) / Rows < left);
      }
      inputs_[i] += kRun * input_stride_;
    }
  }

  Reader reader_;
  RingShape shape_;
  uint8_t* memory_;
  const uint8_t* weights_;
  const uint16_t* inputs_[kInputCopies];
  int tile_stride_, input_stride_, chunks_;
};

}  // namespace lanner::cuda
