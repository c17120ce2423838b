#include "backends/cuda/weights.h"

#include <algorithm>

#include "backends/cuda/kernels/weights/pack.h"
#include "backends/cuda/kernels/weights/packings.h"
#include "backends/cuda/runtime.h"
#include "base/half.h"
#include "base/os/machine.h"
#include "base/sizes.h"
#include "base/thread_pool.h"

namespace lanner::cuda {
namespace {

constexpr int64_t kPieceBytes = 4 << 20;
constexpr int kMaxLanes = 12;
// The skinny product may read a chunk too many, which has to decode to finite numbers.
constexpr int kReadPastEnd = layout_info(Layout::Dense).chunk_bytes();

void upload_now(void* to, std::span<const uint16_t> values) {
  check(cudaMemcpyAsync(to, values.data(), values.size_bytes(), cudaMemcpyHostToDevice,
                        cudaStreamPerThread),
        "copying weights");
  check(cudaStreamSynchronize(cudaStreamPerThread), "copying weights");
}

}  // namespace

PackedSize::PackedSize(const Packing& packed_as, int sources, int rows, int64_t columns, int count)
    : packing(packed_as),
      experts(count),
      tiles(sources * round_up(rows, kChunkColumns) / kTileRows),
      chunks(static_cast<int>(ceil_div(columns, kChunkColumns))) {}

int64_t PackedSize::data_bytes() const { return experts * expert_bytes() + kReadPastEnd; }

// A chunk past the end may lie in one more block.
int64_t PackedSize::block_scales_bytes() const {
  return 4 * ((experts - 1) * expert_scale_words() +
              int64_t{packing.blocks(chunks + chunks % 2)} * block_stride());
}

bool takes_e4m3_inputs(const Weight& weight, int experts) {
  return packing_for(weight.encoding(), false).takes_e4m3_inputs &&
         weight.cols % kE4m3Columns == 0 && weight.rows / experts % 4 == 0;
}

bool has_e4m3_weights(const Program& program, const Linear& op) {
  return std::ranges::all_of(op.parts, [&](const Projection& part) {
    return takes_e4m3_inputs(program.weights[part.weight]);
  });
}

// One thread's way to the device. While some lanes read the checkpoint, others copy and pack.
class WeightStore::Lane {
 public:
  Lane(const Card& card, int64_t bytes)
      : host_(allocate_pinned(bytes)),
        device_(allocate_device(bytes, "loading buffers")),
        stream_(make_stream()),
        queue_(stream_.get(), card, false) {}

  void upload(const Program& program, const Piece& piece) {
    const PlacedMatrix& matrix = *piece.matrix;
    const Weight& first = program.weights[matrix.first];
    const int sources = matrix.up ? 2 : 1, rows_in_tile = kTileRows / sources;
    const int64_t expert_rows = first.rows / matrix.size.experts;
    const int64_t first_row = int64_t{piece.first_tile} * rows_in_tile;
    const int64_t rows =
        std::clamp<int64_t>(expert_rows - first_row, 0, int64_t{piece.tiles} * rows_in_tile);
    const int64_t bytes = rows * first.row_bytes();
    for (int i = 0; i < sources && rows > 0; ++i) {
      (i ? program.weights[*matrix.up] : first)
          .read(
              piece.expert * expert_rows + first_row,
              {reinterpret_cast<std::byte*>(host_.get()) + i * bytes, static_cast<size_t>(bytes)});
    }
    check(cudaMemcpyAsync(device_.get(), host_.get(), sources * bytes, cudaMemcpyHostToDevice,
                          stream_.get()),
          "copying weights");
    const PackedSize& size = matrix.size;
    const int64_t first_tile = int64_t{piece.expert} * size.tiles + piece.first_tile;
    const Packing& packing = size.packing;
    const int chunks = size.chunks;
    launch_pack(queue_,
                {.format = first.format,
                 .planes = first.encoding().planes(first.cols),
                 .sources = {device_.get(), matrix.up ? device_.get() + bytes : nullptr},
                 .rows = static_cast<int>(rows) * sources,
                 .columns = static_cast<int>(first.cols),
                 .tiles = piece.tiles,
                 .chunks = chunks,
                 .packing = packing,
                 .out = matrix.data + first_tile * chunks * packing.chunk_bytes,
                 .block_scales = matrix.block_scales + piece.first_tile * 8 * packing.block_words +
                                 piece.expert * size.expert_scale_words(),
                 .block_stride = size.block_stride()});
    check(cudaStreamSynchronize(stream_.get()), "packing weights");
  }

 private:
  PinnedMemory host_;
  DeviceMemory device_;
  Stream stream_;
  Queue queue_;
};

uint8_t* WeightStore::reserve(int64_t bytes) {
  uint8_t* place = memory_ + bytes_;
  bytes_ += round_up(bytes, 256);
  return place;
}

PackedSize WeightStore::size_of(const Projection& first, bool has_up, int experts,
                                bool compact) const {
  const Weight& weight = program_.weights[first.weight];
  return {packing_for(weight.encoding(), compact), has_up ? 2 : 1,
          static_cast<int>(weight.rows / experts), weight.cols, experts};
}

Matrix WeightStore::matrix(const Projection& first, const Projection* up, int experts) {
  const auto up_weight = up ? std::optional(up->weight) : std::nullopt;
  auto placed = std::ranges::find_if(matrices_, [&](const PlacedMatrix& other) {
    return other.first == first.weight && other.up == up_weight && other.size.experts == experts;
  });
  if (placed == matrices_.end()) {
    const PackedSize size = size_of(first, up != nullptr, experts, compact_);
    placed =
        matrices_.insert(placed, {first.weight, up_weight, size, reserve(size.data_bytes()),
                                  reinterpret_cast<uint32_t*>(reserve(size.block_scales_bytes()))});
  }
  Matrix matrix = without_data(first, up, placed->size);
  matrix.data = placed->data;
  matrix.block_scales = placed->block_scales;
  return matrix;
}

// Only a piece is packed at a time, so the faster layout costs nothing.
Matrix WeightStore::hosted_matrix(const Projection& first, const Projection* up, int experts) {
  return without_data(first, up, size_of(first, up != nullptr, experts, false));
}

Matrix WeightStore::without_data(const Projection& first, const Projection* up,
                                 const PackedSize& size) {
  const int stride = size.tiles * kTileRows;
  float* bias = nullptr;
  if (first.bias || (up && up->bias)) {
    bias = reinterpret_cast<float*>(reserve(int64_t{4} * size.experts * stride));
    vectors_.push_back(
        {first.bias, up ? up->bias : std::nullopt, up != nullptr, size.experts, stride, bias});
  }
  return {
      .bias = bias,
      .rows = (up ? 2 : 1) * static_cast<int>(program_.weights[first.weight].rows / size.experts),
      .tiles = size.tiles,
      .packing = size.packing,
      .grid = grid(size.packing)};
}

const uint32_t* WeightStore::grid(const Packing& packing) {
  if (packing.grid_bytes == 0) return nullptr;
  uint32_t*& place = grids_[packing.format];
  if (!place) place = reinterpret_cast<uint32_t*>(reserve(packing.grid_bytes));
  return place;
}

const float* WeightStore::vector(std::optional<WeightId> weight) {
  if (!weight) return nullptr;
  const Weight& source = program_.weights[*weight];
  const auto length = static_cast<int>(round_up(source.rows * source.cols, kChunkColumns));
  auto* data = reinterpret_cast<float*>(reserve(int64_t{4} * length));
  vectors_.push_back({weight, std::nullopt, false, 1, length, data});
  return data;
}

const uint16_t* WeightStore::bf16_rows(WeightId weight, int columns) {
  auto placed = std::ranges::find(rows_, weight, &PlacedRows::weight);
  if (placed != rows_.end()) return placed->data;
  const Weight& source = program_.weights[weight];
  const auto stride = round_up<int64_t>(source.cols, columns);
  rows_.push_back({weight, stride, reinterpret_cast<uint16_t*>(reserve(2 * source.rows * stride))});
  return rows_.back().data;
}

LowRanks WeightStore::low_ranks(const Projection& projection) {
  if (projection.low_ranks.empty()) return {};
  const LowRankShape shape = low_rank_shape(program_, projection.low_ranks);
  low_ranks_.push_back({projection.low_ranks, reserve(shape.bytes)});
  const Weight& weight = program_.weights[projection.weight];
  const auto words =
      static_cast<int>(ceil_div(weight.cols, kRankPieceColumns) * shape.rank_blocks * kRankBlock);
  uint8_t* pieces = reserve(int64_t{8} * words);
  vectors_.push_back({.rows = 1, .stride = 2 * words, .data = reinterpret_cast<float*>(pieces)});
  return {.places = reinterpret_cast<const LowRankPlace*>(low_ranks_.back().data),
          .adapters = shape.adapters,
          .rank_blocks = shape.rank_blocks,
          .outputs = static_cast<int>(round_up<int64_t>(weight.rows, kLowRankPadding)),
          .pieces = reinterpret_cast<uint64_t*>(pieces)};
}

void WeightStore::upload_rows(const PlacedRows& rows) const {
  const Weight& source = program_.weights[rows.weight];
  const std::vector<float> values = source.floats();
  std::vector<uint16_t> rounded(source.rows * rows.stride);
  for (int64_t row = 0; row < source.rows; ++row) {
    std::ranges::transform(std::span(values).subspan(row * source.cols, source.cols),
                           rounded.begin() + row * rows.stride, float_to_bf16);
  }
  upload_now(rows.data, rounded);
}

void WeightStore::upload_vectors() const {
  for (const PlacedVector& vector : vectors_) {
    std::vector<float> padded(static_cast<size_t>(vector.rows) * vector.stride);
    for (int side = 0; side < 2; ++side) {
      const std::optional<WeightId> source = side ? vector.up : vector.first;
      if (!source) continue;
      const std::vector<float> values = program_.weights[*source].floats();
      const size_t length = values.size() / vector.rows;
      for (size_t i = 0; i < values.size(); ++i) {
        padded[i / length * vector.stride + i % length * (1 + vector.alternates) + side] =
            values[i];
      }
    }
    check(cudaMemcpyAsync(vector.data, padded.data(), 4 * padded.size(), cudaMemcpyHostToDevice,
                          cudaStreamPerThread),
          "copying weights");
  }
  for (const auto& [format, place] : grids_) {
    const std::vector<uint32_t> table = grid_table(format);
    check(cudaMemcpyAsync(place, table.data(), 4 * table.size(), cudaMemcpyHostToDevice,
                          cudaStreamPerThread),
          "copying weights");
  }
  check(cudaStreamSynchronize(cudaStreamPerThread), "copying weights");
}

void WeightStore::upload(const Card& card) const {
  std::vector<Piece> pieces;
  int64_t largest = 0;
  for (const PlacedMatrix& matrix : matrices_) {
    const int64_t stored_tile_bytes = kTileRows * program_.weights[matrix.first].row_bytes();
    const auto most = static_cast<int>(
        std::clamp<int64_t>(kPieceBytes / stored_tile_bytes, 1, matrix.size.tiles));
    largest = std::max(largest, most * stored_tile_bytes);
    for (int expert = 0; expert < matrix.size.experts; ++expert) {
      for (int tile = 0; tile < matrix.size.tiles; tile += most) {
        pieces.push_back({&matrix, expert, tile, std::min(most, matrix.size.tiles - tile)});
      }
    }
  }
  // A lane takes about as long to set up as to move 16 pieces.
  const auto useful = static_cast<int>(bytes_ / (16 * kPieceBytes)) + 1;
  ThreadPool pool(std::min({useful, usable_cores(), kMaxLanes}));
  std::vector<std::optional<Lane>> lanes(pool.threads());
  pool.for_each(static_cast<int>(pieces.size()), [&](int index, int thread) {
    if (!lanes[thread]) {
      check(cudaSetDevice(card.index), "choosing the GPU");
      lanes[thread].emplace(card, largest);
    }
    lanes[thread]->upload(program_, pieces[index]);
  });
  pool.for_each(static_cast<int>(rows_.size()), [&](int index, int) {
    check(cudaSetDevice(card.index), "choosing the GPU");
    upload_rows(rows_[index]);
  });
  pool.for_each(static_cast<int>(low_ranks_.size()), [&](int index, int) {
    check(cudaSetDevice(card.index), "choosing the GPU");
    upload_now(low_ranks_[index].data, pack_low_ranks(program_, low_ranks_[index].low_ranks));
  });
  upload_vectors();
}

}  // namespace lanner::cuda
