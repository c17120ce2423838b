#pragma once

#include <optional>
#include <string_view>

#include "models/family.h"

namespace lanner {

// Which format each tensor gets. Names and sizes agree with the files that others publish.
struct Mix {
  std::string_view name;
  int gguf_file_type;          // or -1, if a GGUF cannot hold the mix
  Format body;                 // most matrices
  Format sensitive;            // V and the MLP's output, in some layers
  std::optional<Format> head;  // none to leave it, and the embeddings, as they are

  // `weight.format` for a tensor that is to stay as it is.
  Format format_for(std::string_view gguf_name, const Weight& weight, const Config& config,
                    bool embedding_is_head) const;
};

inline constexpr Mix kMixes[] = {
    {"q8_0", 7, Format::Q8_0, Format::Q8_0, Format::Q8_0},
    {"q6_k", 18, Format::Q6_K, Format::Q6_K, Format::Q6_K},
    {"q5_k_m", 17, Format::Q5_K, Format::Q6_K, Format::Q6_K},
    {"q4_k_m", 15, Format::Q4_K, Format::Q6_K, Format::Q6_K},
    {"q4_0", 2, Format::Q4_0, Format::Q4_0, Format::Q6_K},
    {"iq4_xs", 30, Format::IQ4_XS, Format::Q5_K, Format::Q6_K},
    {"fp8", -1, Format::F8_E4M3, Format::F8_E4M3, std::nullopt},
};

// In any case. Throws, listing the mixes, if there is none of that name.
const Mix& find_mix(std::string_view name);

// Vectors, routers and what the family lists: small, sensitive, and f32 in a GGUF.
bool keeps_full_precision(std::string_view gguf_name, const Weight& weight, const Family& family);

}  // namespace lanner
