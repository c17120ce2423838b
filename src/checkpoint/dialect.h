#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "checkpoint/config.h"

namespace lanner {

// A tensor's name in a GGUF and in a Checkpoint. `#` stands for the layer. A pair without a final
// ".weight" or ".bias" stands for both.
struct NamePair {
  std::string_view gguf, standard;
};

// How one family's files are written.
struct FamilyDialect {
  std::string_view model_type;
  std::string_view gguf_architecture;
  std::string_view defaults;  // a JSON object: what Transformers assumes for an absent key
  std::span<const NamePair> names;
  bool uses_decoder_names = true;  // Llama's names, where `names` has none
  bool has_rope = true;
  bool is_encoder = false;             // each token sees the whole input, so it cannot generate
  bool gguf_interleaves_rope = false;  // rows 2i and 2i + 1 of a Q or K head are a pair
  bool gains_lack_one = false;         // safetensors hold w where the gain is 1 + w
  bool is_recurrent = false;           // it has "linear_attention" layers

  std::optional<std::string> standard_name(std::string_view gguf_name) const;
  std::optional<std::string> gguf_name(std::string_view standard_name) const;
};

// Each throws, naming `source` and the family, if lanner lacks it.
const FamilyDialect& dialect_of_model_type(std::string_view model_type, std::string_view source);
const FamilyDialect& dialect_of_architecture(std::string_view architecture,
                                             std::string_view source);
const FamilyDialect& dialect_of(const Config& standard);

// The 12 of "layers.12.mlp.up_proj.weight".
std::optional<int> layer_of(std::string_view tensor_name);

}  // namespace lanner
