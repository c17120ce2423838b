#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"

namespace lanner {

// A mix gives each tensor a format: "q4_k_m" is mostly q4_k, with q6_k where errors cost most.
std::vector<std::string> mix_names();

// A view whose matrices are encoded as they are read, on `threads` threads in all however many
// read at once, with a progress bar. Nothing is kept, so read each once. Tensors that are
// quantized already stay as they are.
Checkpoint quantized(const Checkpoint& checkpoint, std::string_view mix, int threads);

// Writes a standard GGUF, with the tokenizer and the chat template. `path` appears only when whole.
void write_quantized_gguf(const ModelFiles& files, std::string_view mix, int threads,
                          const std::filesystem::path& path);

}  // namespace lanner
