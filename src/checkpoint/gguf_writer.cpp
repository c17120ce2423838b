#include "checkpoint/gguf_writer.h"

#include <algorithm>

#include "base/os/output_file.h"
#include "base/sizes.h"
#include "checkpoint/gguf_file.h"

namespace lanner {
namespace {

constexpr uint32_t kGgufVersion = 3;
constexpr int64_t kWriteBytes = 16 << 20;

template <class T>
void put_number(std::string& bytes, T value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void put_string(std::string& bytes, std::string_view text) {
  put_number<uint64_t>(bytes, text.size());
  bytes += text;
}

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

// Fastest first.
std::vector<int64_t> dimensions_of(std::string_view name, const Weight& weight, int experts,
                                   const TensorShapes& shapes) {
  if (const auto given = shapes.find(name); given != shapes.end()) return given->second;
  if (experts > 0 && name.ends_with("_exps.weight")) {
    return {weight.cols, weight.rows / experts, experts};
  }
  if (weight.rows == 1) return {weight.cols};
  return {weight.cols, weight.rows};
}

void append_padding(OutputFile& file) {
  file.append(std::string(round_up(file.size(), kGgufAlignment) - file.size(), '\0'));
}

void append_model(const MetadataWriter& metadata, const Tensors& tensors, int experts,
                  const TensorShapes& shapes, OutputFile& file) {
  std::string header = metadata.header(std::ssize(tensors));
  int64_t offset = 0;
  for (const auto& [name, weight] : tensors) {
    const std::vector<int64_t> dimensions = dimensions_of(name, weight, experts, shapes);
    put_string(header, name);
    put_number<uint32_t>(header, dimensions.size());
    for (const int64_t extent : dimensions) put_number(header, extent);
    put_number<uint32_t>(header, info(weight.format).ggml_type);
    put_number(header, offset);
    offset += round_up(weight.bytes(), kGgufAlignment);
  }
  file.require_room(std::ssize(header) + offset);
  file.append(header);
  append_padding(file);

  std::vector<std::byte> piece;
  for (const auto& [name, weight] : tensors) {
    const int64_t piece_rows = ceil_div(kWriteBytes, weight.row_bytes());
    for (int64_t first = 0; first < weight.rows; first += piece_rows) {
      piece.resize(std::min(piece_rows, weight.rows - first) * weight.row_bytes());
      weight.read(first, piece);
      file.append(piece);
    }
    append_padding(file);
  }
}

}  // namespace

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

void write_gguf_file(const MetadataWriter& metadata, const Tensors& tensors, int experts,
                     const std::filesystem::path& path, const TensorShapes& shapes) {
  OutputFile file(path.string() + ".incomplete");
  if (!file.lock(/*wait=*/false)) fail("another program is writing {}", path.string());
  try {
    file.clear();
    append_model(metadata, tensors, experts, shapes, file);
    file.publish(path);
  } catch (...) {
    file.discard();
    throw;
  }
}

}  // namespace lanner
