#include "checkpoint/gguf_file.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/sizes.h"
#include "checkpoint/file_region.h"
#include "checkpoint/quantized/gguf_scales.h"

namespace lanner {
namespace {

static_assert(std::endian::native == std::endian::little, "model files are little-endian");

constexpr int kMaxDimensions = 4;
constexpr uint64_t kMaxEntries = 1 << 20;  // of keys, and of tensors
constexpr int64_t kFirstHeaderBytes = 1 << 20, kMaxGgufHeaderBytes = 256 << 20;

// Formats that exist but that lanner lacks, so that they can be refused by name.
constexpr std::pair<uint32_t, std::string_view> kOtherFormats[] = {
    {9, "Q8_1"}, {15, "Q8_K"}, {24, "I8"}, {25, "I16"}, {26, "I32"}, {27, "I64"}, {28, "F64"},
};

// Draft heads map their tokens to the model's with 64-bit integers, which are given as f32.
bool is_token_map(const GgufTensorEntry& entry) {
  return entry.name == "d2t" && entry.ggml_type == 27;
}
// Integers that lanner has no use for.
bool is_token_ordering(const GgufTensorEntry& entry) {
  return entry.name.starts_with("masked_embd_ordering");
}

class Cursor {
 public:
  Cursor(std::string_view bytes, const std::string& source) : bytes_(bytes), source_(source) {}
  int64_t position() const { return position_; }

  std::string_view take(uint64_t count, uint64_t item_bytes = 1) {
    if (count > (bytes_.size() - position_) / item_bytes) {
      fail<GgufCutShort>("{} is cut short or damaged: it ends inside its header; download it again",
                         source_);
    }
    position_ += count * item_bytes;
    return since(position_ - count * item_bytes);
  }

  template <class T>
  T read() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::string_view string() { return take(read<uint64_t>()); }

  GgufValue value(std::string_view key) {
    GgufValue value{.type = type(key)};
    uint64_t count = 1;
    if (value.type == GgufType::Array) {
      value = {.type = type(key), .is_array = true};
      count = read<uint64_t>();
      if (value.type == GgufType::Array) fail("{}: {} is a list of lists", source_, key);
    }
    const size_t start = position_;
    if (value.type == GgufType::String) {
      for (uint64_t i = 0; i < count; ++i) string();
    } else {
      take(count, gguf_type_bytes(value.type));
    }
    value.count = static_cast<int64_t>(count);
    value.bytes = since(start);
    return value;
  }

  GgufTensorEntry tensor() {
    GgufTensorEntry entry{.name = string()};
    const auto dimensions = read<uint32_t>();
    if (dimensions > kMaxDimensions) {
      fail("{}: tensor {:.200} has {} dimensions", source_, entry.name, dimensions);
    }
    for (uint32_t i = 0; i < dimensions; ++i) entry.shape.push_back(read<int64_t>());
    std::ranges::reverse(entry.shape);
    entry.ggml_type = read<uint32_t>();
    entry.offset = read<int64_t>();
    return entry;
  }

 private:
  std::string_view since(size_t start) const { return bytes_.substr(start, position_ - start); }

  GgufType type(std::string_view key) {
    const auto code = read<uint32_t>();
    if (code > static_cast<uint32_t>(GgufType::F64)) {
      fail("{} is damaged: {:.200} has the unknown type {}", source_, key, code);
    }
    return static_cast<GgufType>(code);
  }

  std::string_view bytes_;
  const std::string& source_;
  size_t position_ = 0;
};

// A header does not state its length, so this doubles `beginning` until the header fits.
GgufHeader read_header(const InputFile& file, std::string& beginning) {
  for (int64_t wanted = kFirstHeaderBytes; wanted <= kMaxGgufHeaderBytes; wanted *= 2) {
    const int64_t have = std::ssize(beginning);
    beginning.resize(std::min(wanted, file.size()));
    file.read(have, std::as_writable_bytes(std::span(beginning)).subspan(have));
    try {
      return parse_gguf_header(beginning, file.name());
    } catch (const GgufCutShort&) {
      if (wanted >= file.size()) throw;
    }
  }
  fail("{} is damaged: its header is longer than {} bytes", file.name(), kMaxGgufHeaderBytes);
}

void add_tensors(const GgufFile& part, Tensors& tensors) {
  std::vector<FileRegion> regions;
  std::vector<Weight> weights;
  for (const GgufTensorEntry& entry : part.header.tensors) {
    if (is_token_ordering(entry)) continue;
    const Format format = gguf_format(entry, part.file->name());
    FileRegion& region = regions.emplace_back(std::string(entry.name), part.file);
    region.set_shape(entry.shape);
    if (region.cols % info(format).block_weights != 0) {
      fail("{} has rows of {}, which do not fit {} blocks of {}", region.description(), region.cols,
           info(format).name, info(format).block_weights);
    }
    region.offset = checked_add(part.header.data_offset, entry.offset, region.description());
    region.bytes = region.rows * bytes_for(format, region.cols) * (is_token_map(entry) ? 2 : 1);
    weights.push_back(is_token_map(entry) ? region.integers_as_weight() : region.as_weight(format));
  }
  check_regions(regions);
  check_gguf_scales(part.header, part.file->name());
  for (size_t i = 0; i < regions.size(); ++i) {
    if (regions[i].bytes == 0) continue;
    if (!tensors.emplace(regions[i].name, std::move(weights[i])).second) {
      fail("{} appears twice", regions[i].description());
    }
  }
}

}  // namespace

GgufHeader parse_gguf_header(std::string_view bytes, const std::string& source) {
  if (bytes.starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the file itself; run `git lfs pull`", source);
  }
  if (!bytes.starts_with("GGUF")) {
    fail("{} is not a GGUF file; give a GGUF, or a folder of safetensors", source);
  }
  Cursor cursor(bytes, source);
  cursor.take(4);
  const auto version = cursor.read<uint32_t>();
  if (version == 3U << 24) fail("{} is a big-endian GGUF, which lanner cannot read", source);
  if (version != 2 && version != 3) {
    fail("{} is GGUF version {}; lanner reads versions 2 and 3", source, version);
  }
  const auto tensor_count = cursor.read<uint64_t>(), key_count = cursor.read<uint64_t>();
  if (std::max(tensor_count, key_count) > kMaxEntries) {
    fail("{} is damaged: it claims {} tensors and {} keys", source, tensor_count, key_count);
  }

  GgufMetadata::Values values;
  for (uint64_t i = 0; i < key_count; ++i) {
    const std::string_view key = cursor.string();
    if (!values.emplace(key, cursor.value(key)).second) {
      fail("{} is damaged: the key \"{:.200}\" appears twice", source, key);
    }
  }
  GgufHeader header{.metadata = {source, std::move(values)}};
  for (uint64_t i = 0; i < tensor_count; ++i) header.tensors.push_back(cursor.tensor());

  const int64_t alignment = header.metadata.integer("general.alignment").value_or(kGgufAlignment);
  if (alignment > UINT32_MAX || alignment < 1 || !std::has_single_bit<uint64_t>(alignment)) {
    fail("{}: general.alignment is {}; it must be a power of two", source, alignment);
  }
  header.data_offset = round_up(cursor.position(), alignment);
  return header;
}

Format gguf_format(const GgufTensorEntry& entry, std::string_view source) {
  if (is_token_map(entry) || is_token_ordering(entry)) return Format::F32;
  for (const FormatInfo& known : kFormats) {
    if (int64_t{known.ggml_type} == entry.ggml_type) return known.format;
  }
  std::string name = str("number {}", entry.ggml_type);
  for (const auto& [type, other] : kOtherFormats) {
    if (type == entry.ggml_type) name = other;
  }
  fail("{}: tensor {} has the format {}, which lanner lacks; use a Q4_K_M or Q8_0 file", source,
       entry.name, name);
}

GgufFile::GgufFile(const std::filesystem::path& path)
    : file(std::make_shared<InputFile>(path)), header(read_header(*file, beginning)) {}

Tensors GgufFile::tensors() const {
  const GgufMetadata& metadata = header.metadata;
  Tensors tensors;
  add_tensors(*this, tensors);
  const int64_t count = metadata.integer("split.count").value_or(1);
  if (count <= 1) {
    attach_gguf_scales(tensors, file->name());
    return tensors;
  }

  const std::vector<std::string> parts = gguf_parts(file->name());
  if (std::ssize(parts) != count) {
    fail("{} is one of {} parts, so its name must end in -00001-of-{:05}.gguf", file->name(), count,
         count);
  }
  for (int64_t i = 1; i < count; ++i) {
    const GgufFile part(parts[i]);
    const GgufMetadata& own = part.header.metadata;
    if (own.integer("split.no") != i || own.integer("split.count") != count) {
      fail("{} is not part {} of {}", parts[i], i + 1, count);
    }
    add_tensors(part, tensors);
  }
  const int64_t expected = metadata.integer("split.tensors.count").value_or(std::ssize(tensors));
  if (expected != std::ssize(tensors)) {
    fail("{}: its parts hold {} tensors, but should hold {}", file->name(), tensors.size(),
         expected);
  }
  attach_gguf_scales(tensors, file->name());
  return tensors;
}

std::vector<std::string> gguf_parts(const std::string& name) {
  constexpr std::string_view kPattern = "-#####-of-#####.gguf";
  const auto fits = [](char wanted, char c) {
    return wanted == '#' ? c >= '0' && c <= '9' : c == wanted;
  };
  if (name.size() < kPattern.size()) return {name};
  const size_t stem = name.size() - kPattern.size();
  if (!std::ranges::equal(kPattern, name.substr(stem), fits)) return {name};
  const int count = std::stoi(name.substr(stem + kPattern.rfind('-') + 1));
  if (count == 0) return {name};
  std::vector<std::string> parts;
  for (int i = 1; i <= count; ++i) {
    parts.push_back(str("{}-{:05}-of-{:05}.gguf", name.substr(0, stem), i, count));
  }
  return parts;
}

}  // namespace lanner
