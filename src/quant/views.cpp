#include "quant/views.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>

#include "base/error.h"
#include "base/sizes.h"
#include "quant/weight_change.h"

namespace lanner {
namespace {

using Bytes = std::span<std::byte>;

// Views that go through a buffer work in pieces of about this size, which stay in cache.
constexpr int64_t kPieceBytes = 256 << 10;

void require(bool suits, const Weight& source) {
  if (!suits) {
    fail("{} has shape [{}, {}], which does not fit the model's config", source.name, source.rows,
         source.cols);
  }
}

Weight view_of(const Weight& source, int64_t rows, int64_t cols) {
  return {.name = source.name,
          .format = source.format,
          .scaling = source.scaling,
          .rows = rows,
          .cols = cols,
          .order = source.order};
}

// Strides are in bytes.
template <int64_t Size>
void transpose_tiles(const std::byte* in, int64_t in_stride, int64_t rows, int64_t cols,
                     std::byte* out, int64_t out_stride) {
  constexpr int64_t kTile = 16;
  for (int64_t first_col = 0; first_col < cols; first_col += kTile) {
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t c = first_col; c < std::min(cols, first_col + kTile); ++c) {
        std::memcpy(out + c * out_stride + r * Size, in + r * in_stride + c * Size, Size);
      }
    }
  }
}

[[noreturn]] void refuse_transposed(const Weight& source) {
  fail(
      "{} is stored transposed, which lanner can undo only in floats, or in FP8 with square blocks",
      source.name);
}

// Every row of a transpose needs all of its matrix, so that is read once and kept for a while.
class Transposer {
 public:
  Transposer(Weight source, int64_t matrices)
      : source_(std::move(source)),
        inputs_(source_.rows / matrices),
        from_(source_.encoding().planes(source_.cols)),
        to_(source_.encoding().planes(inputs_)) {}

  void read(int64_t first, Bytes out) {
    const int64_t row_bytes = to_.row_bytes;
    while (!out.empty()) {
      const int64_t index = first / source_.cols, row = first % source_.cols;
      const int64_t rows = std::min(source_.cols - row, std::ssize(out) / row_bytes);
      const auto matrix = take(index, rows);
      {
        const std::lock_guard lock(matrix->filling);
        if (matrix->bytes.empty()) matrix->bytes = transposed(index);
      }
      std::memcpy(out.data(), matrix->bytes.data() + row * row_bytes, rows * row_bytes);
      first += rows;
      out = out.subspan(rows * row_bytes);
    }
  }

 private:
  struct Matrix {
    std::mutex filling;
    std::vector<std::byte> bytes;
    int64_t rows_taken = 0;
  };

  std::shared_ptr<Matrix> take(int64_t index, int64_t rows) {
    const std::lock_guard lock(mutex_);
    auto& slot = held_[index];
    if (!slot) slot = std::make_shared<Matrix>();
    auto matrix = slot;
    matrix->rows_taken += rows;
    if (matrix->rows_taken >= source_.cols) held_.erase(index);
    return matrix;
  }

  std::vector<std::byte> transposed(int64_t index) const {
    constexpr int64_t kBandRows = 64;
    const int64_t size = is_quantized(source_.format) ? 1 : info(source_.format).block_bytes;
    const auto move = size == 4   ? transpose_tiles<4>
                      : size == 2 ? transpose_tiles<2>
                                  : transpose_tiles<1>;
    std::vector<std::byte> result(source_.cols * to_.row_bytes), band;
    for (int64_t first = 0; first < inputs_; first += kBandRows) {
      const int64_t rows = std::min(kBandRows, inputs_ - first);
      band.resize(rows * from_.row_bytes);
      source_.read(index * inputs_ + first, band);
      move(band.data(), from_.row_bytes, rows, source_.cols, result.data() + first * size,
           to_.row_bytes);
      for (int64_t r = 0; r < rows && from_.groups > 0; ++r) {
        move_scales(&band[r * from_.row_bytes + from_.scales_at], first + r, result.data());
      }
    }
    return result;
  }

  // The first input of a square block gives its scale to all its outputs, and the others must
  // agree.
  void move_scales(const std::byte* scales, int64_t input, std::byte* result) const {
    const int64_t side = from_.scaling.group, size = bytes_for(from_.scaling.type, 1);
    std::byte* column = result + to_.scales_at + input / side * size;
    for (int64_t output = 0; output < source_.cols; output += input % side == 0 ? 1 : side) {
      const std::byte* scale = scales + output / side * size;
      if (input % side == 0) std::memcpy(column + output * to_.row_bytes, scale, size);
      if (std::memcmp(column + output * to_.row_bytes, scale, size) != 0)
        refuse_transposed(source_);
    }
  }

  Weight source_;
  int64_t inputs_;
  Planes from_, to_;
  std::mutex mutex_;
  std::map<int64_t, std::shared_ptr<Matrix>> held_;
};

// The runs of `length` columns that begin at `starts`, side by side. A cut inside a group makes
// smaller groups, which repeat their scales and zeros.
Weight gather_col_runs(const Weight& source, const std::vector<int64_t>& starts, int64_t length) {
  Weight view = view_of(source, source.rows, std::ssize(starts) * length);
  if (int64_t group = source.scaling.group; group > 0 && group < source.cols) {
    if (starts.size() > 1) group = std::gcd(group, length);
    for (const int64_t start : starts) group = std::gcd(group, start);
    view.scaling.group = static_cast<int>(group);
  }
  const Planes from = source.encoding().planes(source.cols), to = view.encoding().planes(view.cols);
  std::vector<int64_t> groups(to.groups);
  for (int64_t g = 0; g < to.groups; ++g) {
    const int64_t column = g * to.scaling.group;
    groups[g] = (starts[column / length] + column % length) / from.scaling.group;
  }
  const auto copy_row = [=, format = source.format](const std::byte* in, std::byte* out) {
    const int64_t run_bytes = bytes_for(format, length),
                  scale_bytes = bytes_for(to.scaling.type, 1);
    for (size_t run = 0; run < starts.size(); ++run) {
      std::memcpy(out + run * run_bytes, in + bytes_for(format, starts[run]), run_bytes);
    }
    std::fill(out + to.scales_at, out + to.row_bytes, std::byte{});
    for (int64_t g = 0; g < to.groups; ++g) {
      std::copy_n(in + from.scales_at + groups[g] * scale_bytes, scale_bytes,
                  out + to.scales_at + g * scale_bytes);
      if (to.scaling.has_zeros) out[to.zeros_at + g] = in[from.zeros_at + groups[g]];
    }
  };
  view.read = [=](int64_t first, Bytes out) {
    std::vector<std::byte> piece;
    while (!out.empty()) {
      const int64_t rows =
          std::min(std::ssize(out) / to.row_bytes, ceil_div(kPieceBytes, from.row_bytes));
      piece.resize(rows * from.row_bytes);
      source.read(first, piece);
      for (int64_t r = 0; r < rows; ++r)
        copy_row(&piece[r * from.row_bytes], &out[r * to.row_bytes]);
      first += rows;
      out = out.subspan(rows * to.row_bytes);
    }
  };
  return view;
}

template <int Bits>
void sort_codes(const std::vector<int32_t>& order, std::vector<uint8_t>& codes, uint8_t* row) {
  const int32_t* input = order.data();
  uint8_t* __restrict code = codes.data();
  const size_t bytes = codes.size() * Bits / 8;
  if constexpr (Bits == 8) {
    std::memcpy(code, row, bytes);
    for (size_t i = 0; i < bytes; ++i) row[i] = code[input[i]];
  } else {
    for (size_t i = 0; i < bytes; ++i) {
      code[2 * i] = row[i] & 15;
      code[2 * i + 1] = row[i] >> 4;
    }
    for (size_t i = 0; i < bytes; ++i) row[i] = code[input[2 * i]] | code[input[2 * i + 1]] << 4;
  }
}

}  // namespace

Weight slice_rows(const Weight& source, int64_t first, int64_t rows) {
  require(first >= 0 && rows >= 0 && rows <= source.rows - first, source);
  Weight view = view_of(source, rows, source.cols);
  view.read = [read = source.read, first](int64_t row, Bytes out) { read(first + row, out); };
  view.is_stored = source.is_stored;
  view.changes =
      with_rows_viewed(source, [&](const Weight& up) { return slice_rows(up, first, rows); });
  return view;
}

Weight slice_cols(const Weight& source, int64_t first, int64_t cols) {
  if (source.order) return slice_cols(map_values(source, std::identity{}), first, cols);
  const int block = info(source.format).block_weights;
  require(first >= 0 && cols > 0 && cols <= source.cols - first, source);
  require(first % block == 0 && cols % block == 0, source);
  return gather_col_runs(source, {first}, cols);
}

Weight gather_rows(const Weight& source, int64_t rows, std::function<int64_t(int64_t)> source_row) {
  Weight view = view_of(source, rows, source.cols);
  view.changes =
      with_rows_viewed(source, [&](const Weight& up) { return gather_rows(up, rows, source_row); });
  view.read = [source, source_row = std::move(source_row)](int64_t first, Bytes out) {
    const int64_t row_bytes = source.row_bytes(), total = std::ssize(out) / row_bytes;
    for (int64_t done = 0, run = 0; done < total; done += run) {
      const int64_t start = source_row(first + done);
      for (run = 1; done + run < total && source_row(first + done + run) == start + run;) ++run;
      source.read(start, out.subspan(done * row_bytes, run * row_bytes));
    }
  };
  return view;
}

Weight swap_output_axes(const Weight& weight, int64_t a, int64_t b, int64_t inner) {
  const bool is_bias = weight.rows == 1;
  const Weight by_output = is_bias ? reshape(weight, 1) : weight;
  const int64_t period = a * b * inner;
  if (period == 0 || by_output.rows % period != 0) {
    fail("{} has {} outputs, which do not fit the config's heads", weight.name, by_output.rows);
  }
  const Weight swapped = gather_rows(by_output, by_output.rows, [=](int64_t row) {
    const int64_t at = row % period / inner;
    return row / period * period + (at % a * b + at / a) * inner + row % inner;
  });
  return is_bias ? reshape(swapped, weight.cols) : swapped;
}

Weight swap_input_axes(const Weight& weight, int64_t a, int64_t b, int64_t inner) {
  if (weight.cols != a * b * inner) {
    fail("{} has {} inputs, which do not fit the config's heads", weight.name, weight.cols);
  }
  Weight swapped = weight;
  if (weight.order) {
    std::vector<int32_t> order = *weight.order;
    for (int32_t& input : order) {
      const int64_t at = input / inner;
      input = static_cast<int32_t>((at % b * a + at / b) * inner + input % inner);
    }
    swapped.order = std::make_shared<const std::vector<int32_t>>(std::move(order));
  } else {
    std::vector<int64_t> starts(a * b);
    for (int64_t at = 0; at < a * b; ++at) starts[at] = (at % a * b + at / a) * inner;
    const bool cuts_blocks = inner % info(weight.format).block_weights != 0;
    swapped =
        gather_col_runs(cuts_blocks ? map_values(weight, std::identity{}) : weight, starts, inner);
  }
  swapped.changes = with_cols_viewed(
      weight, [&](const Weight& down) { return swap_input_axes(down, a, b, inner); });
  return swapped;
}

Weight sort_cols(const Weight& source, std::vector<int32_t> order) {
  Weight view = view_of(source, source.rows, source.cols);
  view.order = std::make_shared<const std::vector<int32_t>>(std::move(order));
  view.read = [source, order = view.order](int64_t first, Bytes out) {
    source.read(first, out);
    const auto sort = source.format == Format::INT4 ? sort_codes<4> : sort_codes<8>;
    std::vector<uint8_t> codes(source.cols);
    for (const int64_t stride = source.row_bytes(); !out.empty(); out = out.subspan(stride)) {
      sort(*order, codes, reinterpret_cast<uint8_t*>(out.data()));
    }
  };
  return view;
}

Weight concat_rows(std::string name, std::vector<Weight> parts) {
  const bool mixed = std::ranges::any_of(parts, [&](const Weight& part) {
    return part.encoding() != parts[0].encoding() || !same_order(part.order, parts[0].order);
  });
  for (const Weight& part : parts) require(part.cols == parts[0].cols, part);
  WeightChanges changes = concat_changes(parts);
  std::vector<int64_t> ends;
  for (Weight& part : parts) {
    if (mixed) part = map_values(part, std::identity{});
    ends.push_back((ends.empty() ? 0 : ends.back()) + part.rows);
  }
  Weight view = view_of(parts.at(0), ends.back(), parts[0].cols);
  view.name = std::move(name);
  view.changes = std::move(changes);
  view.read = [parts = std::make_shared<const std::vector<Weight>>(std::move(parts)),
               ends = std::move(ends)](int64_t first, Bytes out) {
    for (auto i = std::ranges::upper_bound(ends, first) - ends.begin(); !out.empty(); ++i) {
      const Weight& part = (*parts)[i];
      const int64_t bytes =
          std::min<int64_t>(std::ssize(out), (ends[i] - first) * part.row_bytes());
      part.read(first - (ends[i] - part.rows), out.first(bytes));
      out = out.subspan(bytes);
      first = ends[i];
    }
  };
  return view;
}

Weight reshape(const Weight& source, int64_t cols) {
  if (source.scaling.group > 0 && cols != source.cols) {
    return reshape(map_values(source, std::identity{}), cols);
  }
  const int64_t count = source.rows * source.cols;
  require(cols > 0 && count % cols == 0 && cols % info(source.format).block_weights == 0, source);
  Weight view = view_of(source, count / cols, cols);
  view.is_stored = source.is_stored;
  view.read = [source, row_bytes = view.row_bytes()](int64_t first, Bytes out) {
    const int64_t stride = source.row_bytes();
    const int64_t row = first * row_bytes / stride, skip = first * row_bytes % stride;
    if (skip == 0 && out.size() % stride == 0) return source.read(row, out);
    std::vector<std::byte> covering(round_up(skip + std::ssize(out), stride));
    source.read(row, covering);
    std::memcpy(out.data(), covering.data() + skip, out.size());
  };
  return view;
}

Weight transpose(const Weight& source, int64_t matrices) {
  if (is_quantized(source.format) && source.format != Format::F8_E4M3) refuse_transposed(source);
  require(matrices > 0 && source.rows % matrices == 0, source);
  if (source.rows / matrices % info(source.format).block_weights != 0) {
    return transpose(map_values(source, std::identity{}), matrices);
  }
  Weight view = view_of(source, matrices * source.cols, source.rows / matrices);
  view.read = [transposer = std::make_shared<Transposer>(source, matrices)](
                  int64_t first, Bytes out) { transposer->read(first, out); };
  return view;
}

Weight map_values(const Weight& source, std::function<float(float)> map) {
  Weight view = view_of(source, source.rows, source.cols);
  view.format = Format::F32;
  view.scaling = {};
  view.order = nullptr;
  view.read = [source, map = std::move(map)](int64_t first, Bytes out) {
    std::vector<float> values(out.size() / sizeof(float));  // `out` may be unaligned
    source.decode_rows(first, values);
    std::ranges::transform(values, values.begin(), map);
    std::ranges::copy(std::as_bytes(std::span(values)), out.begin());
  };
  return view;
}

}  // namespace lanner
