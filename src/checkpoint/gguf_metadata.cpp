#include "checkpoint/gguf_metadata.h"

#include <cstring>

#include "base/error.h"

namespace lanner {
namespace {

template <class Stored, class Wanted>
std::vector<Wanted> widen(const GgufValue& value) {
  std::vector<Wanted> list(value.count);
  for (size_t i = 0; i < list.size(); ++i) {
    Stored item;
    std::memcpy(&item, value.bytes.data() + i * sizeof item, sizeof item);
    list[i] = static_cast<Wanted>(item);
  }
  return list;
}

}  // namespace

int gguf_type_bytes(GgufType type) {
  constexpr int kBytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
  return kBytes[static_cast<int>(type)];
}

std::vector<std::string_view> GgufMetadata::strings(std::string_view key) const {
  if (!has(key)) return {};
  const GgufValue& value = values_.at(key);
  if (value.type != GgufType::String) fail("{}: {} must hold text", source_, key);
  std::vector<std::string_view> list(value.count);
  const char* next = value.bytes.data();
  for (std::string_view& item : list) {
    uint64_t length = 0;
    std::memcpy(&length, next, sizeof length);
    item = {next + sizeof length, length};
    next += sizeof length + length;
  }
  return list;
}

std::vector<int64_t> GgufMetadata::integers(std::string_view key) const {
  if (!has(key)) return {};
  switch (const GgufValue& value = values_.at(key); value.type) {
    case GgufType::Bool:
    case GgufType::U8: return widen<uint8_t, int64_t>(value);
    case GgufType::I8: return widen<int8_t, int64_t>(value);
    case GgufType::U16: return widen<uint16_t, int64_t>(value);
    case GgufType::I16: return widen<int16_t, int64_t>(value);
    case GgufType::U32: return widen<uint32_t, int64_t>(value);
    case GgufType::I32: return widen<int32_t, int64_t>(value);
    case GgufType::U64:
    case GgufType::I64: return widen<int64_t, int64_t>(value);
    case GgufType::F32:
    case GgufType::F64:
    case GgufType::String:
    case GgufType::Array: break;
  }
  fail("{}: {} must hold whole numbers", source_, key);
}

std::vector<double> GgufMetadata::numbers(std::string_view key) const {
  if (!has(key)) return {};
  const GgufValue& value = values_.at(key);
  if (value.type == GgufType::F32) return widen<float, double>(value);
  if (value.type == GgufType::F64) return widen<double, double>(value);
  if (value.type == GgufType::String) fail("{}: {} must hold numbers", source_, key);
  const std::vector<int64_t> whole = integers(key);
  return {whole.begin(), whole.end()};
}

template <class T>
std::optional<T> GgufMetadata::only(std::string_view key, const std::vector<T>& list) const {
  if (!has(key)) return std::nullopt;
  if (list.size() != 1) fail("{}: {} must be one value, not a list", source_, key);
  return list[0];
}

std::optional<std::string_view> GgufMetadata::string(std::string_view key) const {
  return only(key, strings(key));
}

std::optional<int64_t> GgufMetadata::integer(std::string_view key) const {
  return only(key, integers(key));
}

std::optional<double> GgufMetadata::number(std::string_view key) const {
  return only(key, numbers(key));
}

std::optional<bool> GgufMetadata::boolean(std::string_view key) const {
  const auto value = integer(key);
  return value ? std::optional(*value != 0) : std::nullopt;
}

}  // namespace lanner
