#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/sizes.h"
#include "checkpoint/quantized/quantized_matrix.h"

namespace lanner {
namespace {

constexpr int64_t kRowPieceBytes = 128 << 10;  // stays in cache until it has been moved

// Eight nibbles, each moved to the low half of a byte.
uint64_t spread_nibbles(const std::byte* from) {
  uint32_t word = 0;
  std::memcpy(&word, from, sizeof word);
  uint64_t bits = word;
  bits = (bits | bits << 16) & 0x0000ffff0000ffff;
  bits = (bits | bits << 8) & 0x00ff00ff00ff00ff;
  return (bits | bits << 4) & 0x0f0f0f0f0f0f0f0f;
}

// Stored, byte j holds codes 2j and 2j + 1; in a GGUF block, codes j and j + Codes / 2.
template <int Codes>
void repack_fp4(const std::byte* codes, uint64_t flips, std::byte* out) {
  for (int at = 0; at < Codes / 4; at += 4) {
    const uint64_t bytes =
        (spread_nibbles(codes + at) | spread_nibbles(codes + Codes / 4 + at) << 4) ^ flips;
    std::memcpy(out + 2 * at, &bytes, sizeof bytes);
  }
}

class RowReader {
 public:
  explicit RowReader(QuantizedMatrix matrix)
      : m_(std::move(matrix)),
        format_(m_.encoding().format),
        planes_(m_.encoding().planes(m_.padded_inputs())),
        code_bytes_(m_.codes.region.bytes / (m_.stack * m_.outputs)),
        groups_(ceil_div<int64_t>(m_.inputs, m_.scheme.cols)) {}

  void read(int64_t first, std::span<std::byte> out) const {
    std::vector<std::byte> codes;
    while (!out.empty()) {
      const int64_t rows =
          std::min({std::ssize(out) / planes_.row_bytes, ceil_div(kRowPieceBytes, code_bytes_),
                    m_.outputs - first % m_.outputs});
      codes.resize(rows * code_bytes_);
      m_.codes.read(first * code_bytes_ / m_.codes.element_bytes(), codes);
      if (format_ == Format::NVFP4 || format_ == Format::MXFP4) {
        write_fp4(first, rows, codes.data(), out.data());
      } else {
        write_planes(first, rows, codes.data(), out.data());
        if (m_.zeros) write_zeros(first, rows, out.data());
      }
      first += rows;
      out = out.subspan(rows * planes_.row_bytes);
    }
  }

 private:
  // Where the scales of a row begin.
  int64_t first_scale(int64_t row) const {
    const int64_t tiles = ceil_div<int64_t>(m_.outputs, m_.scheme.rows);
    return (row / m_.outputs * tiles + row % m_.outputs / m_.scheme.rows) * groups_;
  }

  void write_planes(int64_t first, int64_t rows, const std::byte* codes, std::byte* out) const {
    const int64_t start = first_scale(first);
    const std::vector<float> scales =
        m_.scales.scales(start, first_scale(first + rows - 1) + groups_ - start);
    const bool is_signed = m_.codes.dtype == "I8";
    for (int64_t r = 0; r < rows; ++r, out += planes_.row_bytes, codes += code_bytes_) {
      std::memcpy(out, codes, code_bytes_);
      std::fill(out + code_bytes_, out + planes_.scales_at, std::byte{});
      for (int64_t at = 0; is_signed && at < planes_.scales_at; at += 8) {
        uint64_t bytes = 0;
        std::memcpy(&bytes, out + at, sizeof bytes);
        bytes ^= 0x8080808080808080;
        std::memcpy(out + at, &bytes, sizeof bytes);
      }
      write_scales(planes_, &scales[first_scale(first + r) - start], groups_, 1, out);
    }
  }

  // They are signed bytes in the shape of the scales, or else unsigned and packed along the
  // outputs.
  void write_zeros(int64_t first, int64_t rows, std::byte* out) const {
    const bool is_packed = m_.zeros->dtype == "I32";
    const int bits = m_.scheme.bits, in_a_word = 32 / bits;
    const auto first_zero = [&](int64_t row) {
      return is_packed ? row / in_a_word * groups_ : first_scale(row);
    };
    const int64_t start = first_zero(first);
    const std::vector<int64_t> zeros =
        m_.zeros->integers(start, first_zero(first + rows - 1) + groups_ - start);
    for (int64_t row = first; row < first + rows; ++row, out += planes_.row_bytes) {
      const int64_t* own = &zeros[first_zero(row) - start];
      const int64_t shift = row % in_a_word * bits;
      for (int64_t g = 0; g < groups_; ++g) {
        const int64_t zero =
            is_packed ? own[g] >> shift & ((1 << bits) - 1) : own[g] + planes_.default_zero;
        if (zero < 0 || zero >= 2 * planes_.default_zero) {
          fail("{} holds {}, which is not a {}-bit zero", m_.zeros->region.description(), own[g],
               bits);
        }
        out[planes_.zeros_at + g] = static_cast<std::byte>(zero);
      }
    }
  }

  float global_scale(int64_t row) const {
    const float stored = m_.global_scale->scales(row / m_.outputs, 1)[0];
    const float scale = m_.divides_by_global_scale ? 1 / stored : stored;
    if (!std::isfinite(scale)) fail("{} is 0", m_.global_scale->region.description());
    return scale;
  }

  void write_fp4(int64_t first, int64_t rows, const std::byte* codes, std::byte* out) const {
    std::vector<std::byte> scales(rows * groups_);
    m_.scales.read(first * groups_, scales);
    if (format_ == Format::MXFP4) {
      for (size_t b = 0; b < scales.size(); ++b, out += info(Format::MXFP4).block_bytes) {
        out[0] = scales[b];
        repack_fp4<32>(codes + 16 * b, 0, out + 1);
      }
      return;
    }
    const float global = global_scale(first);
    for (int64_t r = 0; r < rows; ++r, out += planes_.row_bytes) {
      constexpr int kBlockBytes = info(Format::NVFP4).block_bytes;
      std::fill_n(out + planes_.scales_at - kBlockBytes, kBlockBytes, std::byte{});
      for (int64_t g = 0; g < groups_; ++g, codes += 8) {
        const auto scale = static_cast<uint8_t>(scales[r * groups_ + g]);
        if ((scale & 127) == 127) {
          fail("{} holds a scale that is not finite", m_.scales.region.description());
        }
        // A block's scales have no sign, so the codes take it.
        std::byte* block = out + g / 4 * kBlockBytes;
        block[g % 4] = static_cast<std::byte>(scale & 127);
        repack_fp4<16>(codes, scale & 128 ? 0x8888888888888888 : 0, block + 4 + g % 4 * 8);
      }
      write_scales(planes_, &global, 1, 1, out);
    }
  }

  QuantizedMatrix m_;
  Format format_;
  Planes planes_;
  int64_t code_bytes_, groups_;  // in a stored row
};

}  // namespace

Weight read_by_rows(QuantizedMatrix matrix) {
  Weight weight = matrix.unread();
  weight.read = [reader = std::make_shared<const RowReader>(std::move(matrix))](
                    int64_t first, std::span<std::byte> out) { reader->read(first, out); };
  return weight;
}

}  // namespace lanner
