#include "checkpoint/safetensors.h"

#include <algorithm>
#include <cstring>

#include "base/json.h"
#include "base/log.h"
#include "base/sizes.h"
#include "checkpoint/quantized/quantized_tensors.h"

namespace lanner {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

std::string header_of(const InputFile& file) {
  constexpr std::string_view kPointer = "version https://git-lfs";
  const std::string start = file.text(0, std::ssize(kPointer));
  if (start == kPointer) {
    fail("{} is a Git LFS pointer, not the weights; run `git lfs pull`", file.name());
  }
  uint64_t length = UINT64_MAX;
  if (start.size() >= sizeof length) std::memcpy(&length, start.data(), sizeof length);
  if (length > kMaxHeaderBytes || length > file.size() - sizeof length) {
    fail("{} is cut short or is not a safetensors file; download it again", file.name());
  }
  return file.text(sizeof length, static_cast<int64_t>(length));
}

void add_shard(const fs::path& path, Contents contents, StoredTensors& tensors) {
  const auto file = std::make_shared<const InputFile>(path);
  const std::string text = header_of(*file);
  const Config header(parse_json(text, "the header of " + file->name()), file->name());
  std::vector<FileRegion> regions;
  for (const auto& [name, value] : header.json().items()) {
    if (name == "__metadata__") continue;
    FileRegion& region = regions.emplace_back(name, file);
    const Config entry(value, region.description());
    const std::string dtype = entry.string("dtype");
    const std::vector<int64_t> range = entry.integers("data_offsets");
    if (range.size() != 2 || range[0] < 0 || range[1] < range[0]) {
      entry.reject("data_offsets", "must be a start and an end");
    }
    const std::vector<int64_t> shape = entry.integers("shape");
    region.set_shape(shape);
    region.offset = checked_add(8 + std::ssize(text), range[0], region.description());
    region.bytes = range[1] - range[0];
    const StoredTensor tensor{region, dtype, shape};
    const int64_t expected = tensor.count() * tensor.element_bytes();
    if (tensor.element_bytes() > 0 && region.bytes != expected) {
      fail("{} has {} bytes, but its shape needs {}", region.description(), region.bytes, expected);
    }
    if (region.bytes > 0 && !tensors.emplace(name, tensor).second) {
      fail("{} is also in {}", region.description(), tensors.at(name).region.file->name());
    }
  }
  if (contents == Contents::Present) check_regions(regions);
}

std::vector<std::string> weight_files(const ModelFiles& folder) {
  if (fs::exists(folder.path() / kSafetensorsFile)) return {std::string(kSafetensorsFile)};
  if (const auto index = folder.read(kSafetensorsIndex)) {
    return shard_names(*index, folder.name_of(kSafetensorsIndex));
  }
  std::vector<std::string> names;
  bool has_pickles = false;
  for (const auto& entry : fs::directory_iterator(folder.path())) {
    const std::string name = entry.path().filename().string();
    // macOS leaves a hidden twin beside each file that it copies.
    if (name.ends_with(".safetensors") && !name.starts_with('.')) names.push_back(name);
    has_pickles |= name.starts_with("pytorch_model");
  }
  if (names.empty()) {
    fail("{} has no {}{}", folder.path().string(), kSafetensorsFile,
         has_pickles ? "; lanner cannot read PyTorch's .bin files, so convert them" : "");
  }
  std::ranges::sort(names);
  return names;
}

// A list of 64-bit integers, each as a row of four 16-bit digits, the lowest first.
Weight as_digits(const FileRegion& region) {
  return {.name = region.name,
          .rows = region.bytes / 8,
          .cols = 4,
          .read = [region](int64_t first, std::span<std::byte> out) {
            std::vector<uint16_t> stored(out.size() / sizeof(float));
            region.file->read(region.offset + 8 * first, std::as_writable_bytes(std::span(stored)));
            const std::vector<float> digits(stored.begin(), stored.end());
            std::memcpy(out.data(), digits.data(), out.size());
          }};
}

// Every weight, under its stored name. Leaves in `stored` the tensors that are not weights.
Tensors take_weights(StoredTensors& stored, const ModelFiles& folder, Contents contents) {
  Tensors weights = take_quantized(stored, read_schemes(folder), contents);
  std::erase_if(stored, [&](const auto& entry) {
    const auto& [name, tensor] = entry;
    if (name == "d2t" && tensor.dtype == "I64") {  // a draft head's map of tokens
      return weights.emplace(name, tensor.region.integers_as_weight()).second;
    }
    const auto format = tensor.float_format();
    if (format && !weights.emplace(name, tensor.region.as_weight(*format)).second) {
      fail("{} is there both quantized and not", tensor.region.description());
    }
    if (tensor.dtype == "I64") return weights.emplace(name, as_digits(tensor.region)).second;
    return format.has_value();
  });
  return weights;
}

Tensors tensors_of_part(StoredTensors stored, const ModelFiles& folder, Contents contents,
                        ModelPart part) {
  Tensors weights = take_weights(stored, folder, contents);
  const bool multimodal = std::ranges::any_of(
      weights, [](const auto& entry) { return names_a_text_model(entry.first); });
  for (const auto& [name, tensor] : stored) {
    if (!name_in_part(name, multimodal, part)) continue;
    const std::string what =
        str("{} is stored as {:.20}", tensor.region.description(), tensor.dtype);
    if (name.ends_with("weight") || name.ends_with("weight_packed")) {
      fail("{}, but config.json does not say how it is quantized", what);
    }
    if (contents == Contents::Present) log_warning(what + ", and is not used");
  }
  Tensors tensors;
  for (auto& [stored_name, weight] : weights) {
    const auto name = name_in_part(stored_name, multimodal, part);
    if (name && !tensors.emplace(*name, std::move(weight)).second) {
      fail("{}: tensor {} appears twice, under different prefixes", folder.path().string(),
           stored_name);
    }
  }
  return tensors;
}

}  // namespace

bool names_a_text_model(std::string_view name) {
  return name.find("language_model.") != name.npos || name.starts_with("model.text_model.");
}

std::optional<std::string_view> name_in_part(std::string_view name, bool multimodal,
                                             ModelPart part) {
  constexpr std::string_view kLeftovers[] = {".attn.bias",   ".attn.masked_bias", ".inv_freq",
                                             "position_ids", ".cos_cached",       ".sin_cached",
                                             "t2d",          ".token_ordering"};
  if (std::ranges::any_of(kLeftovers, [&](auto ending) { return name.ends_with(ending); }))
    return {};
  const bool is_text = !multimodal || names_a_text_model(name) || name.starts_with("lm_head.") ||
                       name.starts_with("mtp.");
  if (is_text != (part == ModelPart::Text)) return {};
  for (const std::string_view prefix :
       {"model.", "language_model.", "text_model.", "model.", "transformer."}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  return name;
}

bool stays_in_folder(std::string_view name) {
  const fs::path path(name);  // on Windows, \a and C:a count as relative, yet leave the folder
  return !name.empty() && name.find('\0') == name.npos && !path.has_root_path() &&
         std::ranges::find(path, "..") == path.end();
}

std::vector<std::string> shard_names(std::string_view index_json, const std::string& source) {
  const Config index(parse_json(index_json, source), source);
  const Config shard_of = index.section("weight_map");
  std::set<std::string> names;
  for (const auto& [tensor, file] : shard_of.json().items()) {
    if (!file.is_string() || !stays_in_folder(file.get<std::string>())) {
      shard_of.reject(tensor, "must name a file inside the model's folder");
    }
    names.insert(file.get<std::string>());
  }
  if (names.empty()) index.reject("weight_map", "lists no tensors");
  return {names.begin(), names.end()};
}

Tensors read_safetensors(const ModelFiles& folder, ModelPart part) {
  StoredTensors stored;
  for (const std::string& name : weight_files(folder)) {
    add_shard(folder.path() / name, Contents::Present, stored);
  }
  return tensors_of_part(std::move(stored), folder, Contents::Present, part);
}

StoredTensors read_safetensors_file(const fs::path& path) {
  StoredTensors stored;
  add_shard(path, Contents::Present, stored);
  return stored;
}

void check_safetensors_headers(const ModelFiles& folder, std::span<const fs::path> beginnings) {
  StoredTensors stored;
  for (const fs::path& path : beginnings) add_shard(path, Contents::HeadersOnly, stored);
  tensors_of_part(std::move(stored), folder, Contents::HeadersOnly, ModelPart::Text);
}

}  // namespace lanner
