#include "quant/weight.h"

#include <algorithm>
#include <cstring>
#include <memory>

namespace lanner {

bool same_order(const ColumnOrder& a, const ColumnOrder& b) {
  return a == b || (a && b && *a == *b);
}

void Weight::decode_rows(int64_t first, std::span<float> out) const {
  std::vector<std::byte> blocks(std::ssize(out) / cols * row_bytes());
  read(first, blocks);
  decode(encoding(), cols, blocks, out);
  if (!order) return;
  std::vector<float> sorted(cols);
  for (; !out.empty(); out = out.subspan(cols)) {
    std::ranges::copy(out.first(cols), sorted.begin());
    for (int64_t c = 0; c < cols; ++c) out[(*order)[c]] = sorted[c];
  }
}

std::vector<float> Weight::floats() const {
  std::vector<float> values(rows * cols);
  decode_rows(0, values);
  return values;
}

Weight owned_weight(std::string name, Encoding encoding, int64_t cols,
                    std::vector<std::byte> bytes) {
  const auto owner = std::make_shared<const std::vector<std::byte>>(std::move(bytes));
  const int64_t row_bytes = encoding.row_bytes(cols);
  return {.name = std::move(name),
          .format = encoding.format,
          .scaling = encoding.scaling,
          .rows = std::ssize(*owner) / row_bytes,
          .cols = cols,
          .read =
              [owner, row_bytes](int64_t first, std::span<std::byte> out) {
                std::memcpy(out.data(), owner->data() + first * row_bytes, out.size());
              },
          .is_stored = true};
}

Weight owned_weight(std::string name, int64_t cols, std::span<const float> values) {
  const auto bytes = std::as_bytes(values);
  return owned_weight(std::move(name), Format::F32, cols, {bytes.begin(), bytes.end()});
}

}  // namespace lanner
