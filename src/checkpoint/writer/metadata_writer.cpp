#include "checkpoint/writer/metadata_writer.h"

#include <algorithm>

namespace lanner {
namespace {

constexpr uint32_t kGgufVersion = 3;

std::string encode_numbers(GgufType type, std::span<const double> values) {
  std::string bytes;
  for (const double value : values) {
    if (type == GgufType::F32) {
      put_number(bytes, static_cast<float>(value));
    } else if (type == GgufType::Bool) {
      put_number(bytes, value != 0);
    } else {
      put_number(bytes, static_cast<uint32_t>(std::clamp<double>(value, 0, INT32_MAX)));
    }
  }
  return bytes;
}

}  // namespace

void put_string(std::string& bytes, std::string_view text) {
  put_number<uint64_t>(bytes, text.size());
  bytes += text;
}

void MetadataWriter::set(std::string_view key, const GgufValue& value) {
  std::string entry;
  put_string(entry, key);
  if (value.is_array) put_number(entry, static_cast<uint32_t>(GgufType::Array));
  put_number(entry, static_cast<uint32_t>(value.type));
  if (value.is_array) put_number(entry, value.count);
  entries_[std::string(key)] = entry.append(value.bytes);
}

void MetadataWriter::set_string(std::string_view key, std::string_view text) {
  std::string bytes;
  put_string(bytes, text);
  set(key, {.type = GgufType::String, .bytes = bytes});
}

void MetadataWriter::set_strings(std::string_view key, std::span<const std::string> texts) {
  std::string bytes;
  for (const std::string& text : texts) put_string(bytes, text);
  set(key,
      {.type = GgufType::String, .is_array = true, .count = std::ssize(texts), .bytes = bytes});
}

void MetadataWriter::set_number(std::string_view key, GgufType type, double value) {
  set(key, {.type = type, .bytes = encode_numbers(type, {&value, 1})});
}

void MetadataWriter::set_numbers(std::string_view key, GgufType type,
                                 std::span<const double> values) {
  set(key, {.type = type,
            .is_array = true,
            .count = std::ssize(values),
            .bytes = encode_numbers(type, values)});
}

std::string MetadataWriter::header(int64_t tensor_count) const {
  std::string bytes = "GGUF";
  put_number(bytes, kGgufVersion);
  put_number(bytes, tensor_count);
  put_number<uint64_t>(bytes, entries_.size());
  for (const auto& [key, entry] : entries_) bytes += entry;
  return bytes;
}

}  // namespace lanner
