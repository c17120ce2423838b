#include "checkpoint/stored_tensor.h"

#include <cmath>

#include "base/error.h"
#include "quant/encode.h"

namespace lanner {
namespace {

template <class T>
std::vector<T> elements_of(const StoredTensor& tensor, int64_t first, int64_t count) {
  std::vector<T> values(count);
  tensor.read(first, std::as_writable_bytes(std::span(values)));
  return values;
}

template <class T>
std::vector<int64_t> widened_elements(const StoredTensor& tensor, int64_t first, int64_t count) {
  const std::vector<T> values = elements_of<T>(tensor, first, count);
  return {values.begin(), values.end()};
}

}  // namespace

std::optional<Format> StoredTensor::float_format() const {
  if (dtype == "F32") return Format::F32;
  if (dtype == "F16") return Format::F16;
  if (dtype == "BF16") return Format::BF16;
  return std::nullopt;
}

int StoredTensor::element_bytes() const {
  if (const auto format = float_format()) return info(*format).block_bytes;
  if (dtype == "U8" || dtype == "I8" || dtype == "F8_E4M3" || dtype == "F8_E8M0") return 1;
  return dtype == "I32" ? 4 : dtype == "I64" ? 8 : 0;
}

void StoredTensor::read(int64_t first, std::span<std::byte> out) const {
  region.file->read(region.offset + first * element_bytes(), out);
}

std::vector<float> StoredTensor::scales(int64_t first, int64_t count) const {
  std::vector<std::byte> bytes(count * element_bytes());
  read(first, bytes);
  std::vector<float> values(count);
  if (const auto format = float_format()) {
    decode(*format, bytes, values);
  } else {
    for (int64_t i = 0; i < count; ++i) {
      const auto exponent = static_cast<uint32_t>(bytes[i]);
      values[i] = exponent == 0 ? 0x1p-127F : std::bit_cast<float>(exponent << 23);
    }
  }
  if (!std::isfinite(largest_magnitude(values))) {
    fail("{} holds a scale that is not finite", region.description());
  }
  return values;
}

std::vector<int64_t> StoredTensor::integers(int64_t first, int64_t count) const {
  if (dtype == "I8") return widened_elements<int8_t>(*this, first, count);
  if (dtype == "I32") return widened_elements<int32_t>(*this, first, count);
  return elements_of<int64_t>(*this, first, count);
}

}  // namespace lanner
