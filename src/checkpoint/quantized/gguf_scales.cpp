#include "checkpoint/quantized/gguf_scales.h"

#include <cmath>
#include <cstring>

namespace lanner {
namespace {

std::string beside(std::string_view weight_name, std::string_view ending) {
  return std::string(weight_name.substr(0, weight_name.rfind('.'))).append(ending);
}

[[noreturn]] void refuse_gguf_scale(std::string_view source, std::string_view name) {
  fail("{}: tensor {} must be one float, or one for each expert", source, name);
}

Weight with_scales(const Weight& blocks, std::vector<float> scales, bool fp8_inputs) {
  Weight scaled = blocks;
  scaled.scaling = {.group = kWholeRow, .fp8_inputs = fp8_inputs};
  scaled.is_stored = false;
  scaled.read = [blocks, scales = std::move(scales)](int64_t first, std::span<std::byte> out) {
    const int64_t bytes = blocks.row_bytes(), stride = bytes + 4, rows = std::ssize(out) / stride;
    const int64_t rows_of_each = blocks.rows / std::ssize(scales);
    blocks.read(first, out.first(rows * bytes));
    for (int64_t r = rows - 1; r >= 0; --r) {
      std::memmove(&out[r * stride], &out[r * bytes], bytes);
      std::memcpy(&out[r * stride + bytes], &scales[(first + r) / rows_of_each], 4);
    }
  };
  return scaled;
}

}  // namespace

void check_gguf_scales(const GgufHeader& header, std::string_view source) {
  std::map<std::string, const GgufTensorEntry*, std::less<>> matrices;  // by their scales' names
  for (const GgufTensorEntry& entry : header.tensors) {
    if (is_scaled(gguf_format(entry, source))) matrices[beside(entry.name, ".scale")] = &entry;
  }
  for (const GgufTensorEntry& scale : header.tensors) {
    const auto found = matrices.find(scale.name);
    if (found == matrices.end()) continue;
    const std::vector<int64_t>& shape = found->second->shape;
    const int64_t count = scale.shape.empty() ? 1 : scale.shape[0];
    if (scale.shape.size() > 1 || is_quantized(gguf_format(scale, source)) ||
        count != (shape.size() == 3 ? shape[0] : 1)) {
      refuse_gguf_scale(source, scale.name);
    }
  }
}

void attach_gguf_scales(Tensors& tensors, std::string_view source) {
  std::vector<std::string> names;
  for (const auto& [name, weight] : tensors) {
    if (is_scaled(weight.format)) names.push_back(name);
  }
  for (const std::string& name : names) {
    if (name.ends_with(".scale")) refuse_gguf_scale(source, name);
    Weight& weight = tensors.at(name);
    std::vector<float> scales = {1};
    if (const std::optional<Weight> stored = take(tensors, beside(name, ".scale"))) {
      if (is_quantized(stored->format) || stored->rows != 1 || weight.rows % stored->cols != 0) {
        refuse_gguf_scale(source, stored->name);
      }
      scales = stored->floats();
      for (const float scale : scales) {
        if (!std::isfinite(scale)) fail("{}: tensor {} holds {}", source, stored->name, scale);
      }
    }
    const bool fp8_inputs =
        weight.format == Format::F8_E4M3 && tensors.contains(beside(name, ".input_scale"));
    weight = with_scales(weight, std::move(scales), fp8_inputs);
  }
  std::erase_if(tensors, [](const auto& entry) {
    const std::string& name = entry.first;
    return name.ends_with(".input_scale") || name.ends_with(".k_scale") ||
           name.ends_with(".v_scale");
  });
}

}  // namespace lanner
