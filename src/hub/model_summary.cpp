#include "hub/model_summary.h"

#include <algorithm>
#include <map>
#include <vector>

#include "base/os/open_file.h"
#include "checkpoint/gguf_file.h"
#include "models/adapters.h"

namespace lanner {
namespace {

namespace fs = std::filesystem;

// A folder's GGUFs are models of their own.
std::vector<fs::path> files_of_model(const fs::path& path) {
  std::vector<fs::path> files;
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) {
    for (const std::string& part : gguf_parts(path.filename().string())) {
      files.push_back(path.parent_path() / part);
    }
  }
  for (const auto& entry : fs::directory_iterator(path, ignored)) {
    if (entry.path().extension() != ".gguf") files.push_back(entry.path());
  }
  std::erase_if(files, [&](const fs::path& file) { return !fs::is_regular_file(file, ignored); });
  return files;
}

}  // namespace

ModelSummary summarize_model(const Model& model, const fs::path& path) {
  ModelSummary summary{.task = model.task,
                       .family = model.family,
                       .is_gguf = !fs::is_directory(path),
                       .context_length = model.context_length,
                       .output_width = model.output_width()};
  std::map<Format, int64_t> bytes_in;
  const Program base = without_adapters(model.program);
  for (const Weight& weight : base.weights) {
    summary.parameters += weight.rows * weight.cols;
    bytes_in[weight.format] += weight.bytes();
  }
  const auto most = std::ranges::max_element(bytes_in, {}, [](auto& sum) { return sum.second; });
  if (most != bytes_in.end()) summary.format = info(most->first).name;
  for (const fs::path& file : files_of_model(path)) {
    const FileStatus status = status_of(file).value_or(FileStatus{});
    summary.modified_at = std::max(summary.modified_at, status.modified.first);
    summary.file_bytes += status.size;
  }
  return summary;
}

ModelSummary summarize_model(const fs::path& path) {
  return summarize_model(build_model(ModelFiles(path)), path);
}

}  // namespace lanner
