#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/model_files.h"

namespace lanner {

// A mix gives each tensor a format: "q4_k_m" is mostly q4_k, with q6_k where errors cost most.
std::vector<std::string> mix_names();
// Those that a GGUF can hold.
std::vector<std::string> gguf_mix_names();

// A view whose matrices are encoded as they are read, with a progress bar. A lone reader gets the
// help of `threads` threads; readers that come together each do their own work. Nothing is kept, so
// read each row once. MXFP4 stays as it is, and a model that is already below 8 bits is refused,
// except by fp8.
Checkpoint quantized(const Checkpoint& checkpoint, std::string_view mix, int threads);

// Writes a standard GGUF, with the tokenizer and the chat template. `path` appears only when whole.
// A vision tower goes in an mmproj beside it, whose path is returned.
std::optional<std::filesystem::path> write_quantized_gguf(const ModelFiles& files,
                                                          std::string_view mix, int threads,
                                                          const std::filesystem::path& path);

}  // namespace lanner
