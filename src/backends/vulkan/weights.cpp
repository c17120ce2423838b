#include "backends/vulkan/weights.h"

#include <algorithm>

#include "backends/common/low_ranks.h"
#include "backends/vulkan/packing.h"
#include "backends/vulkan/shaders/product_interface.h"
#include "base/sizes.h"
#include "base/thread_pool.h"
#include "program/op_description.h"

namespace lanner::vulkan {
namespace {

constexpr int64_t kStagingBytes = 64 << 20;
constexpr int64_t kBandsInTask = 4;

int64_t padded_outputs(const Program& program, const Matrix& matrix) {
  return round_up(matrix.outputs(program), kBandRows);
}

// The matrices that an op's shaders read, with their biases.
struct MatricesIn {
  const Program& program;

  std::vector<Matrix> operator()(const Embed& op) const { return {matrix_of(op)}; }
  std::vector<Matrix> operator()(const HeadLinear& op) const { return {matrix_of(op)}; }
  std::vector<Matrix> operator()(const Linear& op) const { return matrices_of(program, op); }
  std::vector<Matrix> operator()(const Experts& op) const {
    if (!op.shared) return {gate_and_up_of(op), down_of(op)};
    return {gate_and_up_of(op), down_of(op), gate_and_up_of(*op.shared), down_of(*op.shared)};
  }
  template <OneOf<Splice, Norm, Activate, Combine, SumGroups, Repeat, ChooseBlocks, SelectiveScan,
                  Rope, KvWrite, Attend, Route, PickRows, Pool, Keep, Recall, PickColumns,
                  CausalConv, DeltaRule, Handoff, NormResidual, GatedNorm, PrepareAttention>
                Kind>
  std::vector<Matrix> operator()(const Kind&) const {
    return {};
  }
};

// Consecutive rows of a part, and where they go among a matrix's padded rows.
struct Run {
  const Projection& part;
  int64_t first, rows, first_target, step;
};

// Visits the runs that make up the padded rows [begin, end), which start and end with bands.
template <class Visit>
void for_each_run(const Program& program, const Matrix& matrix, int64_t begin, int64_t end,
                  Visit visit) {
  const int64_t height = padded_outputs(program, matrix), step = matrix.gated ? 2 : 1;
  for (int64_t expert = begin / height; expert * height < end; ++expert) {
    int64_t target = expert * height;
    for (const Projection& part : matrix.parts) {
      const int64_t rows = program.weights[part.weight].rows / matrix.experts;
      const auto rows_before = [&](int64_t at) {
        return std::clamp<int64_t>(ceil_div(at - target, step), 0, rows);
      };
      const int64_t first = rows_before(begin), last = rows_before(end);
      if (first < last)
        visit(Run{part, expert * rows + first, last - first, target + first * step, step});
      target += matrix.gated ? 1 : rows;
    }
  }
}

std::vector<float> biases_of(const Program& program, const Matrix& matrix) {
  const int64_t rows = matrix.experts * padded_outputs(program, matrix);
  std::vector<float> biases(rows);
  std::map<WeightId, std::vector<float>> decoded;
  for_each_run(program, matrix, 0, rows, [&](const Run& run) {
    if (!run.part.bias) return;
    std::vector<float>& source = decoded[*run.part.bias];
    if (source.empty()) source = program.weights[*run.part.bias].floats();
    for (int64_t i = 0; i < run.rows; ++i)
      biases[run.first_target + i * run.step] = source[run.first + i];
  });
  return biases;
}

void pack_bands(const Program& program, const Matrix& matrix, int64_t first_band,
                std::span<std::byte> out) {
  const Weight& shape = matrix.first(program);
  const int64_t bytes = band_bytes(shape.encoding(), shape.cols), row_bytes = shape.row_bytes();
  const int64_t begin = first_band * kBandRows, end = begin + std::ssize(out) / bytes * kBandRows;
  std::ranges::fill(out, std::byte{});
  std::vector<std::byte> stored;
  for_each_run(program, matrix, begin, end, [&](const Run& run) {
    stored.resize(run.rows * row_bytes);
    program.weights[run.part.weight].read(run.first, stored);
    for (int64_t i = 0; i < run.rows; ++i) {
      const int64_t row = run.first_target + i * run.step - begin;
      pack_row(shape.encoding(), shape.cols, std::span(stored).subspan(i * row_bytes, row_bytes),
               static_cast<int>(row % kBandRows), out.subspan(row / kBandRows * bytes, bytes));
    }
  });
}

// Gathers writes to the device in host memory, and copies them whenever that is full.
class Uploader {
 public:
  Uploader(Context& context, int64_t capacity)
      : capacity_(capacity),
        staging_(context.device, Where::Host, capacity, "loading weights"),
        commands_(context) {
    commands_.begin();
  }

  int64_t capacity() const { return capacity_; }

  // The caller fills what this returns before the next call.
  std::span<std::byte> write(const Place& target, int64_t bytes) {
    if (used_ + bytes > capacity_) flush();
    const Place source = staging_[0] + std::exchange(used_, used_ + bytes);
    commands_.copy(source, target, bytes);
    return {source.mapped, static_cast<size_t>(bytes)};
  }

  void write(const Place& target, std::span<const std::byte> bytes) {
    for (int64_t at = 0; at < std::ssize(bytes); at += capacity_) {
      const auto piece = bytes.subspan(at, std::min(capacity_, std::ssize(bytes) - at));
      std::ranges::copy(piece, write(target + at, std::ssize(piece)).begin());
    }
  }

  void flush() {
    commands_.end();
    commands_.submit_to_wait();
    commands_.wait();
    commands_.begin();
    used_ = 0;
  }

 private:
  int64_t capacity_, used_ = 0;
  Memory staging_;
  Commands commands_;
};

void upload_matrix(const Program& program, const Matrix& matrix, const Place& target,
                   Uploader& uploader, ThreadPool& pool) {
  const int64_t bytes = band_bytes(matrix.first(program).encoding(), matrix.first(program).cols);
  const int64_t bands = matrix.experts * padded_outputs(program, matrix) / kBandRows;
  const int64_t at_once = uploader.capacity() / bytes;
  if (at_once == 0) fail("the rows of {} are too long", matrix.first(program).name);
  for (int64_t first = 0; first < bands; first += at_once) {
    const int64_t count = std::min(at_once, bands - first);
    const std::span<std::byte> out = uploader.write(target + first * bytes, count * bytes);
    pool.for_each(static_cast<int>(ceil_div(count, kBandsInTask)), [&](int task, int) {
      const int64_t band = task * kBandsInTask;
      pack_bands(program, matrix, first + band,
                 out.subspan(band * bytes, std::min(kBandsInTask, count - band) * bytes));
    });
  }
}

}  // namespace

uint32_t Matrix::outputs(const Program& program) const {
  int64_t rows = 0;
  for (const Projection& part : parts) rows += program.weights[part.weight].rows;
  return rows / experts;
}

Matrix matrix_of(const Embed& op) { return {{{op.table}}}; }

std::vector<Matrix> matrices_of(const Program& program, const Linear& op) {
  std::vector<Matrix> matrices;
  for (const Projection& part : op.parts) {
    if (matrices.empty() ||
        matrices.back().first(program).encoding() != program.weights[part.weight].encoding()) {
      matrices.push_back({.gated = op.gated});
    }
    matrices.back().parts.push_back(part);
  }
  return matrices;
}

Matrix gate_and_up_of(const Experts& op) {
  if (!op.up) return {{op.gate}, false, op.experts};
  return {{op.gate, *op.up}, true, op.experts};
}
Matrix down_of(const Experts& op) { return {{op.down}, false, op.experts}; }

Weights::Weights(const Program& program) {
  for (const Op& op : program.ops) {
    for (const Matrix& matrix : std::visit(MatricesIn{program}, op)) {
      const Weight& shape = matrix.first(program);
      const int64_t rows = matrix.experts * padded_outputs(program, matrix);
      if (const auto* experts = std::get_if<Experts>(&op); !experts || !experts->hosted) {
        add(key_of(Kind::Packed, matrix), matrix,
            rows / kBandRows * band_bytes(shape.encoding(), shape.cols));
      }
      if (uses_grid(shape.format)) {
        add(key_of(shape.format), matrix, 4 * std::ssize(packed_grid(shape.format)));
      }
      for (const Projection& part : matrix.parts) {
        if (part.bias) add(key_of(Kind::Bias, matrix), matrix, 4 * rows);
        if (part.low_ranks.empty()) continue;
        add({Kind::LowRanks, {part.low_ranks[0].down}}, {{part}},
            low_rank_shape(program, part.low_ranks).bytes);
      }
    }
    for (const WeightUse& use : describe_op(op).weights) {
      if (use.role != WeightRole::Floats) continue;
      const Weight& weight = program.weights[use.id];
      add({Kind::Floats, {use.id}}, {}, 4 * round_up(weight.rows * weight.cols, kChunkColumns));
    }
  }
}

void Weights::upload(Context& context, const Program& program) {
  if (entries_.empty()) return;
  memory_ = Memory(context.device, Where::Device, sizes_, "weights");
  Uploader uploader(context, std::min(bytes(), kStagingBytes));
  ThreadPool pool(context.options.threads);
  for (const auto& [key, entry] : entries_) {
    const Place& target = memory_[entry.piece];
    if (key.first == Kind::Packed) {
      upload_matrix(program, entry.matrix, target, uploader, pool);
      continue;
    }
    if (key.first == Kind::LowRanks) {
      const std::vector<uint16_t> packed = pack_low_ranks(program, entry.matrix.parts[0].low_ranks);
      uploader.write(target, std::as_bytes(std::span(packed)));
      continue;
    }
    if (key.first == Kind::Grid) {
      const std::vector<uint32_t> grid = packed_grid(entry.matrix.first(program).format);
      uploader.write(target, std::as_bytes(std::span(grid)));
      continue;
    }
    std::vector<float> floats = key.first == Kind::Bias ? biases_of(program, entry.matrix)
                                                        : program.weights[key.second[0]].floats();
    floats.resize(sizes_[entry.piece] / 4);
    uploader.write(target, std::as_bytes(std::span(floats)));
  }
  uploader.flush();
}

Weights::Key Weights::key_of(Kind kind, const Matrix& matrix) {
  Key key{kind, {matrix.gated, matrix.experts}};
  for (const Projection& part : matrix.parts) {
    key.second.push_back(part.weight);
    if (kind == Kind::Bias) key.second.push_back(part.bias.value_or(-1));
  }
  return key;
}

void Weights::add(const Key& key, const Matrix& matrix, int64_t bytes) {
  if (entries_.emplace(key, Entry{sizes_.size(), matrix}).second) sizes_.push_back(bytes);
}

Address Weights::find(const Key& key) const {
  const auto found = entries_.find(key);
  return found == entries_.end() ? 0 : memory_[found->second.piece].address;
}

}  // namespace lanner::vulkan
