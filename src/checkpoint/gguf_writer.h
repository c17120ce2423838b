#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf_metadata.h"

namespace lanner {

// The keys of a GGUF that is being written. Setting a key again replaces its value.
class MetadataWriter {
 public:
  void set(std::string_view key, const GgufValue& value);
  void set_string(std::string_view key, std::string_view text);
  void set_strings(std::string_view key, std::span<const std::string> texts);
  // `type` is U32, I32, F32 or Bool.
  void set_number(std::string_view key, GgufType type, double value);
  void set_numbers(std::string_view key, GgufType type, std::span<const double> values);
  void erase(const std::string& key) { entries_.erase(key); }

  // A header that is complete once the entries of `tensor_count` tensors follow it.
  std::string header(int64_t tensor_count) const;

 private:
  std::map<std::string, std::string> entries_;
};

// Of tensors with more than two dimensions, the fastest first.
using TensorShapes = std::map<std::string, std::vector<int64_t>, std::less<>>;

// `path` appears only when it is whole. A tensor named "..._exps.weight" is a stack of `experts`.
void write_gguf_file(const MetadataWriter& metadata, const Tensors& tensors, int experts,
                     const std::filesystem::path& path, const TensorShapes& shapes = {});

}  // namespace lanner
