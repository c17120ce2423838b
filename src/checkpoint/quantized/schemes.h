#pragma once

#include <vector>

#include "checkpoint/model_files.h"
#include "quant/encoding.h"

namespace lanner {

// Older quantizers describe their work in these files, and not in config.json.
inline constexpr const char* kQuantizationFiles[] = {"hf_quant_config.json", "quantize_config.json",
                                                     "quant_config.json"};

// One way in which a folder's config says that some of its matrices are quantized.
struct Scheme {
  enum class Kind : uint8_t { Fp8, Nvfp4, Mxfp4, Integers, Awq, Gptq };

  Kind kind;
  int bits = 8;
  int rows = 1, cols = kWholeRow;  // the tile that shares a scale; either may be kWholeRow
  bool has_zeros = false;
  bool is_reordered = false;  // a tensor gives each input's group
  bool fp8_inputs = false;
  int zero_bias = 0;  // what a stored zero lacks

  bool operator==(const Scheme&) const = default;
};

// Empty for a model that is not quantized, or whose method is `mxfp4`. Refuses by name what lanner
// lacks. Reads no weights.
std::vector<Scheme> read_schemes(const ModelFiles& folder);

}  // namespace lanner
