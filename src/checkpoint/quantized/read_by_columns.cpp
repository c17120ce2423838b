#include <algorithm>
#include <atomic>
#include <cstring>
#include <exception>
#include <latch>
#include <list>
#include <mutex>

#include "base/sizes.h"
#include "checkpoint/quantized/quantized_matrix.h"

namespace lanner {
namespace {

// One thread transposes a band of inputs, a tile of outputs at a time.
constexpr int64_t kBandInputs = 256, kTileOutputs = 128;

// A rank of tensor parallelism reads only some rows, so a matrix may never be used up.
constexpr int64_t kMostHeldBytes = 128 << 20;
constexpr size_t kAlwaysHeld = 3;

// A matrix's rows, and the state of the tasks that fill them in.
struct TransposedRows {
  TransposedRows(const void* of, int64_t size, int64_t tasks)
      : owner(of),
        bytes(size),
        data(std::make_unique_for_overwrite<std::byte[]>(size)),
        filled(tasks) {}

  const void* owner;
  int64_t bytes, rows_taken = 0;
  std::unique_ptr<std::byte[]> data;
  std::atomic<int64_t> next_task = 0;
  std::latch filled;
  std::once_flag failing;
  std::exception_ptr failure;
};

// Swaps nibble j of word i with nibble i of word j, for eight words that are `stride` apart. A
// vector does so in each lane.
template <class Word>
void transpose_nibbles(uint32_t* words, int64_t stride) {
  Word w[8];
  for (int i = 0; i < 8; ++i) std::memcpy(&w[i], words + i * stride, sizeof(Word));
  const auto swap = [&]<int Step>(uint32_t mask) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      if (i & Step) continue;
      const Word moved = (w[i] >> 4 * Step ^ w[i | Step]) & mask;
      w[i | Step] ^= moved;
      w[i] ^= moved << 4 * Step;
    }
  };
  swap.template operator()<1>(0x0f0f0f0f);
  swap.template operator()<2>(0x00ff00ff);
  swap.template operator()<4>(0x0000ffff);
  for (int i = 0; i < 8; ++i) std::memcpy(words + i * stride, &w[i], sizeof(Word));
}

}  // namespace

class HeldMatrices {
 public:
  // Counts `rows` of the `all_rows` as read.
  std::shared_ptr<TransposedRows> take(const void* owner, int64_t bytes, int64_t tasks,
                                       int64_t rows, int64_t all_rows) {
    const std::lock_guard lock(mutex_);
    auto entry = std::ranges::find(held_, owner, &TransposedRows::owner);
    if (entry == held_.end()) {
      held_.push_front(std::make_shared<TransposedRows>(owner, bytes, tasks));
    } else {
      held_.splice(held_.begin(), held_, entry);
    }
    std::shared_ptr<TransposedRows> taken = held_.front();
    taken->rows_taken += rows;
    if (taken->rows_taken >= all_rows) held_.pop_front();
    int64_t total = 0;
    size_t count = 0;
    held_.remove_if([&](const auto& matrix) {
      total += matrix->bytes;
      return ++count > kAlwaysHeld && total > kMostHeldBytes;
    });
    return taken;
  }

 private:
  std::mutex mutex_;
  std::list<std::shared_ptr<TransposedRows>> held_;  // the last used is the first
};

namespace {

class ColumnReader {
 public:
  ColumnReader(QuantizedMatrix matrix, std::shared_ptr<HeldMatrices> held)
      : m_(std::move(matrix)),
        held_(std::move(held)),
        planes_(m_.encoding().planes(m_.padded_inputs())),
        is_awq_(m_.scheme.kind == Scheme::Kind::Awq),
        in_a_word_(32 / m_.scheme.bits),
        bands_(ceil_div(m_.inputs, kBandInputs)),
        tasks_(bands_ + ceil_div(m_.outputs, kScaledOutputs)) {}

  void read(int64_t first, std::span<std::byte> out) const {
    const auto rows = held_->take(this, m_.outputs * planes_.row_bytes, tasks_,
                                  std::ssize(out) / planes_.row_bytes, m_.outputs);
    for (int64_t task = 0; (task = rows->next_task++) < tasks_; rows->filled.count_down()) {
      try {
        task < bands_ ? write_codes(task, rows->data.get())
                      : write_scaling(task - bands_, rows->data.get());
      } catch (...) {
        std::call_once(rows->failing, [&] { rows->failure = std::current_exception(); });
      }
    }
    rows->filled.wait();
    if (rows->failure) std::rethrow_exception(rows->failure);
    std::memcpy(out.data(), &rows->data[first * planes_.row_bytes], out.size());
  }

 private:
  static constexpr int64_t kScaledOutputs = 1024;  // in one task

  // Which field of its word an output has. AWQ's order is 0, 2, 4, 6, 1, 3, 5, 7.
  int64_t field_of(int64_t output) const {
    return is_awq_ ? output % 8 / 2 + output % 2 * 4 : output % in_a_word_;
  }

  void write_codes(int64_t band, std::byte* rows) const {
    const int64_t first = band * kBandInputs, outputs = m_.outputs;
    const int64_t words = std::min(kBandInputs, m_.padded_inputs() - first) / in_a_word_;
    const int64_t stored = std::min(kBandInputs, m_.inputs - first) * outputs / in_a_word_;
    const auto codes = std::make_unique_for_overwrite<uint32_t[]>(words * outputs);
    m_.codes.read(first * outputs / in_a_word_,
                  std::as_writable_bytes(std::span(codes.get(), stored)));
    std::fill(codes.get() + stored, codes.get() + words * outputs, 0);

    // AWQ's words then run along the inputs, as GPTQ's do.
    using Lanes = uint32_t __attribute__((vector_size(16)));
    const int64_t octets = outputs / 8;
    for (int64_t w = 0; is_awq_ && w < words; ++w) {
      int64_t at = 0;
      for (; at + 4 <= octets; at += 4) transpose_nibbles<Lanes>(&codes[w * outputs + at], octets);
      for (; at < octets; ++at) transpose_nibbles<uint32_t>(&codes[w * outputs + at], octets);
    }
    rows += first / in_a_word_ * 4;
    for (int64_t tile = 0; tile < outputs; tile += kTileOutputs) {
      const int64_t end = std::min(outputs, tile + kTileOutputs), stride = planes_.row_bytes;
      for (int64_t w = 0; w < words; w += 4) {
        for (int64_t o = tile; o < end; ++o) {
          const uint32_t* from = &codes[w * outputs + (is_awq_ ? field_of(o) * octets + o / 8 : o)];
          const Lanes four = {from[0], from[outputs], from[2 * outputs], from[3 * outputs]};
          std::memcpy(rows + o * stride + 4 * w, &four, sizeof four);
        }
      }
    }
  }

  void write_scaling(int64_t part, std::byte* rows) const {
    const int64_t first = part * kScaledOutputs,
                  count = std::min(kScaledOutputs, m_.outputs - first);
    const int64_t groups = m_.scales.region.rows, words = ceil_div(count, in_a_word_);
    const int bits = m_.scheme.bits;
    std::vector<float> scales;
    std::vector<uint32_t> zeros(groups * words);
    for (int64_t g = 0; g < groups; ++g) {
      const std::vector<float> some = m_.scales.scales(g * m_.outputs + first, count);
      scales.insert(scales.end(), some.begin(), some.end());
      m_.zeros->read(g * m_.zeros->region.cols + first / in_a_word_,
                     std::as_writable_bytes(std::span(zeros).subspan(g * words, words)));
    }
    // GPTQ's v1 subtracts from whole words, so a zero of 0 borrows from the field above it.
    const uint32_t ones = bits == 4 ? 0x11111111 : 0x01010101;
    for (uint32_t& word : zeros) word += ones * m_.scheme.zero_bias;
    for (int64_t o = 0; o < count; ++o) {
      std::byte* row = rows + (first + o) * planes_.row_bytes;
      write_scales(planes_, &scales[o], groups, count, row);
      const uint32_t* word = &zeros[o / in_a_word_];
      const int64_t shift = field_of(o) * bits;
      for (int64_t g = 0; g < groups; ++g) {
        const uint32_t zero = word[g * words] >> shift & ((1 << bits) - 1);
        row[planes_.zeros_at + g] = static_cast<std::byte>(zero);
      }
    }
  }

  QuantizedMatrix m_;
  std::shared_ptr<HeldMatrices> held_;
  Planes planes_;
  bool is_awq_;
  int64_t in_a_word_, bands_, tasks_;
};

}  // namespace

std::shared_ptr<HeldMatrices> make_held_matrices() { return std::make_shared<HeldMatrices>(); }

Weight read_by_columns(QuantizedMatrix matrix, std::shared_ptr<HeldMatrices> held) {
  Weight weight = matrix.unread();
  weight.read = [reader = std::make_shared<const ColumnReader>(std::move(matrix), std::move(held))](
                    int64_t first, std::span<std::byte> out) { reader->read(first, out); };
  return weight;
}

}  // namespace lanner
