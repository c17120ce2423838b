#include "backends/cpu/weights.h"

#include <algorithm>
#include <utility>

#include "base/sizes.h"

namespace lanner::cpu {
namespace {

// What a thread reads at a time stays in its second cache until it has been permuted.
constexpr int64_t kPackBytes = 384 << 10;
// A GPU pins whole pages, and no system has larger ones than this by default.
constexpr int64_t kLargestPageBytes = 64 << 10;

}  // namespace

Weights::Weights(const Program& program, const Kernels& kernels) {
  for (const Weight& weight : program.weights) entries_.push_back({.source = weight});
  for (const Op& op : program.ops) {
    for (const WeightUse& use : describe_op(op).weights) note_use(use, kernels);
  }
  const auto reserve = [&](int64_t bytes) {
    return std::exchange(bytes_, bytes_ + round_up(bytes, kLineBytes));
  };
  for (Entry& entry : entries_) {
    if (entry.matrix) entry.matrix_at = reserve(entry.matrix->bytes());
    if (entry.as_floats) entry.floats_at = reserve(entry.source.rows * entry.source.cols * 4);
  }
}

void Weights::note_use(const WeightUse& use, const Kernels& kernels) {
  Entry& entry = entries_[use.id];
  switch (use.role) {
    case WeightRole::Matrix: entry.matrix.emplace(entry.source, use.experts, kernels); break;
    case WeightRole::Table: entry.as_table = true; break;
    case WeightRole::Bias:
    case WeightRole::LowRank:
    case WeightRole::Floats: entry.as_floats = true; break;
  }
}

void Weights::load(ThreadPool& pool) {
  struct Piece {
    const Entry* entry;
    int first_strip = 0, end_strip = 0;  // none for floats
  };
  std::vector<Piece> pieces;
  std::byte* data = memory_.emplace(round_up(bytes_, kLargestPageBytes)).data();
  for (Entry& entry : entries_) {
    if (entry.matrix) {
      entry.matrix->place(data + entry.matrix_at);
      const int strips = entry.matrix->strip_count();
      const auto step = static_cast<int>(ceil_div(kPackBytes, entry.matrix->strip_bytes()));
      for (int first = 0; first < strips; first += step) {
        pieces.push_back({&entry, first, std::min(first + step, strips)});
      }
    }
    if (entry.as_floats) {
      entry.floats = reinterpret_cast<float*>(data + entry.floats_at);
      pieces.push_back({&entry});
    }
  }
  std::vector<std::vector<std::byte>> scratch(pool.threads());
  pool.for_each(static_cast<int>(pieces.size()), [&](int task, int thread) {
    const auto& [entry, first, end] = pieces[task];
    const Weight& source = entry->source;
    if (first < end) return entry->matrix->pack(source, first, end, scratch[thread]);
    source.decode_rows(0, {entry->floats, entry->floats + source.rows * source.cols});
  });
  // A source may own a copy of its bytes.
  for (Entry& entry : entries_) {
    if (entry.as_table && !entry.matrix) continue;
    entry.source.read = nullptr;
  }
}

std::optional<HostMatrix> Weights::host_matrix(WeightId id) const {
  return matrix(id).within(
      {memory_->data(), static_cast<size_t>(round_up(bytes_, kLargestPageBytes))});
}

void Weights::look_up(WeightId table, int row, std::span<float> out) const {
  const Entry& entry = entries_[table];
  const Weight& source = entry.source;
  if (row < 0 || row >= source.rows) {
    fail("{} has {} rows, so it has no row {}", source.name, source.rows, row);
  }
  if (entry.matrix) return entry.matrix->decode_row(row, out);
  source.decode_rows(row, out);
}

}  // namespace lanner::cpu
