#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "models/model.h"

namespace lanner {

// What a listing says of a model.
struct ModelSummary {
  Task task = Task::Generate;
  std::string family;
  std::string format;  // of most of its weights' bytes
  bool is_gguf = false;
  int context_length = 0, output_width = 0;
  int64_t parameters = 0;
  int64_t file_bytes = 0;
  int64_t modified_at = 0;  // Unix time
};

// `path` is the folder or the GGUF file of `model`.
ModelSummary summarize_model(const Model& model, const std::filesystem::path& path);
// Throws if lanner cannot run it. Reads no matrix.
ModelSummary summarize_model(const std::filesystem::path& path);

}  // namespace lanner
