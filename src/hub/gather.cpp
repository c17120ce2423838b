#include "hub/gather.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/json.h"
#include "base/os/input_file.h"
#include "checkpoint/gguf_file.h"
#include "checkpoint/quantized/gguf_scales.h"
#include "checkpoint/quantized/schemes.h"
#include "checkpoint/safetensors.h"
#include "models/drafters/drafters.h"
#include "models/family.h"
#include "models/files/adapter_file.h"
#include "models/files/retrieval_config.h"
#include "models/files/standard_config.h"
#include "text/tokenizer/tokenizer.h"

namespace lanner {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMostSafetensorsHeaderBytes = 100'000'000;  // the format's own limit

// Returns false until `beginning` holds the whole header. If weights are wanted, throws for a model
// that lanner cannot run.
bool inspect_gguf(std::string_view beginning, const std::string& source, Fetch fetch) {
  try {
    const GgufHeader header = parse_gguf_header(beginning, source);
    if (fetch == Fetch::TextOnly) return true;
    const bool is_first_part = header.metadata.integer("split.no").value_or(0) == 0;
    if (is_first_part && !is_draft_head(header.metadata)) family_of(header.metadata);
    for (const GgufTensorEntry& tensor : header.tensors) gguf_format(tensor, source);
    check_gguf_scales(header, source);
    return true;
  } catch (const GgufCutShort&) {
    return false;
  }
}

// A safetensors file is the length of its header, that JSON, and then the tensors' bytes.
bool has_safetensors_header(std::string_view beginning) {
  uint64_t header_bytes = 0;
  if (beginning.size() < sizeof header_bytes) return false;
  std::memcpy(&header_bytes, beginning.data(), sizeof header_bytes);
  return header_bytes > kMostSafetensorsHeaderBytes ||
         header_bytes <= beginning.size() - sizeof header_bytes;
}

void require_whole_safetensors(const fs::path& path) {
  const InputFile file(path);
  uint64_t header_bytes = 0;
  const auto require = [&](bool holds) {
    if (!holds) fail("{} is cut short or damaged", path.string());
  };
  require(std::cmp_greater_equal(file.size(), sizeof header_bytes));
  file.read(0, std::as_writable_bytes(std::span(&header_bytes, 1)));
  const uint64_t rest_bytes = file.size() - sizeof header_bytes;
  require(header_bytes <= std::min(rest_bytes, kMostSafetensorsHeaderBytes));
  std::string header(header_bytes, '\0');
  file.read(sizeof header_bytes, std::as_writable_bytes(std::span(header)));
  const Json::json_pointer end("/data_offsets/1");
  for (const Json& tensor : parse_json(header, path.string())) {
    require(!tensor.contains(end) || tensor.at(end) <= rest_bytes - header_bytes);
  }
}

class Gatherer {
 public:
  Gatherer(Repository& repository, const Revision& revision, Fetch fetch, FileSource source)
      : repository_(repository),
        revision_(revision),
        fetch_(fetch),
        source_(source),
        folder_(repository.snapshot(revision)) {}

  fs::path gather_gguf(std::string_view tag) {
    const std::vector<std::string> parts = choose_gguf(revision_.files, tag, repository_.id());
    if (fetch_ == Fetch::TextOnly) return gather_gguf_header(parts[0]);
    for (const std::string& name : parts) obtain(name, gguf_job(name));
    if (source_ == FileSource::Cache) GgufFile(folder_ / parts[0]).tensors();
    if (const auto tower = choose_mmproj(revision_.files, parts[0])) obtain_for_images(*tower);
    return folder_ / parts[0];
  }

  // Weights come last, so a snapshot that has them has everything.
  fs::path gather_folder() {
    const bool has_only_adapter =
        revision_.files.contains(kAdapterConfigFile) && !revision_.files.contains("config.json");
    if (fetch_ == Fetch::Adapter || (has_only_adapter && fetch_ != Fetch::TextOnly))
      return gather_adapter();
    const bool needs_config =
        fetch_ != Fetch::TextOnly || !revision_.files.contains("tokenizer.json");
    if (needs_config && revision_.files.contains("config.json")) {
      obtain("config.json");
      if (is_draft_head(ModelFiles(folder_).read_json("config.json"))) return gather_head();
    }
    if (fetch_ != Fetch::TextOnly) {
      obtain("config.json");
      standard_config({ModelFiles(folder_).read_json("config.json").json(), label("config.json")});
    }
    if (tokenizer_file(revision_.files).empty()) refuse_for_lack_of_tokenizer();
    for (const std::string& name : text_files(revision_.files)) obtain(name);
    if (fetch_ == Fetch::TextOnly) return folder_;
    for (const char* name : {"preprocessor_config.json", "processor_config.json"}) {
      obtain_for_images(name);
    }

    const ModelFiles files(folder_);
    for (const std::string& name : revision_.files) {
      if (name.ends_with("Dense/model.safetensors")) obtain(name);
    }
    read_retrieval_config(files);  // to refuse it before the weights
    for (const char* name : kQuantizationFiles) {
      if (revision_.files.contains(name)) obtain(name);
    }
    const bool is_quantized = !read_schemes(files).empty();
    const std::vector<std::string> weights = weight_files();
    const auto is_missing = [&](const std::string& name) { return !fs::exists(folder_ / name); };
    if (source_ != FileSource::Cache && std::ranges::any_of(weights, is_missing)) {
      Tokenizer::load(files);  // likewise
      if (is_quantized) check_headers(files, weights);
    }
    for (const std::string& name : weights) {
      obtain(name);
      if (source_ == FileSource::Cache) require_whole_safetensors(folder_ / name);
    }
    return folder_;
  }

 private:
  fs::path gather_adapter() {
    obtain(std::string(kAdapterConfigFile));
    check_adapter_config(
        {ModelFiles(folder_).read_json(kAdapterConfigFile).json(), label(kAdapterConfigFile)});
    obtain(std::string(kAdapterWeightsFile));
    if (source_ == FileSource::Cache) require_whole_safetensors(folder_ / kAdapterWeightsFile);
    return folder_;
  }

  // A draft head has no tokenizer of its own.
  fs::path gather_head() {
    if (fetch_ == Fetch::TextOnly) return folder_;
    for (const std::string& name : weight_files()) {
      obtain(name);
      if (source_ == FileSource::Cache) require_whole_safetensors(folder_ / name);
    }
    return folder_;
  }

  std::string label(std::string_view name) const { return str("{}/{}", repository_.id(), name); }
  bool trusts(const fs::path& path) const {
    return source_ != FileSource::HubForEachFile && fs::exists(path);
  }

  void obtain(const std::string& name, Download job = {}) {
    if (trusts(folder_ / name) || !obtained_.insert(name).second) return;
    if (source_ == FileSource::Cache || !revision_.files.contains(name)) {
      fail("{} has no {}", repository_.id(), name);
    }
    repository_.fetch(revision_, name, std::move(job));
  }

  // A matrix and its scales may be in different files, so this fetches the beginnings of them all.
  void check_headers(const ModelFiles& files, const std::vector<std::string>& weights) {
    std::vector<fs::path> beginnings;
    for (const std::string& name : weights) {
      if (!revision_.files.contains(name)) fail("{} has no {}", repository_.id(), name);
      if (!trusts(folder_ / name)) {
        repository_.fetch(revision_, name,
                          {.inspect = has_safetensors_header, .beginning_only = true});
      }
      beginnings.push_back(fs::exists(folder_ / name) ? folder_ / name
                                                      : repository_.header(revision_, name));
    }
    const auto remove_beginnings = [&] {
      for (const std::string& name : weights) fs::remove(repository_.header(revision_, name));
    };
    try {
      check_safetensors_headers(files, beginnings);
    } catch (const Error&) {
      remove_beginnings();
      throw;
    }
    remove_beginnings();
  }

  // A cached copy without the file is whole all the same, and runs on text.
  void obtain_for_images(const std::string& name) {
    if (source_ != FileSource::Cache && revision_.files.contains(name)) obtain(name);
  }

  Download gguf_job(const std::string& name) const {
    const auto inspect = [this, name](std::string_view beginning) {
      return inspect_gguf(beginning, label(name), fetch_);
    };
    return {.inspect = inspect, .beginning_only = fetch_ == Fetch::TextOnly};
  }

  fs::path gather_gguf_header(const std::string& name) {
    const fs::path header = repository_.header(revision_, name);
    if (!trusts(header)) obtain(name, gguf_job(name));
    fs::path path = fs::exists(folder_ / name) ? folder_ / name : header;
    if (source_ == FileSource::Cache) const GgufFile parsed(path);
    return path;
  }

  [[noreturn]] void refuse_for_lack_of_tokenizer() const {
    for (const char* other : {"tokenizer.model", "vocab.json"}) {
      if (!revision_.files.contains(other)) continue;
      fail("{} has no tokenizer.json, and lanner does not read its {}; use a GGUF of the model",
           repository_.id(), other);
    }
    fail("{} has no tokenizer.json", repository_.id());
  }

  std::vector<std::string> weight_files() {
    if (revision_.files.contains(kSafetensorsIndex) &&
        !revision_.files.contains(kSafetensorsFile)) {
      obtain(std::string(kSafetensorsIndex));
      return shard_names(*ModelFiles(folder_).read(kSafetensorsIndex), label(kSafetensorsIndex));
    }
    std::vector<std::string> names = unindexed_safetensors(revision_.files);
    if (names.empty()) {
      fail("{} has no safetensors or GGUF weights, and lanner reads no other kind",
           repository_.id());
    }
    return names;
  }

  Repository& repository_;
  const Revision& revision_;
  const Fetch fetch_;
  const FileSource source_;
  const fs::path folder_;
  FileNames obtained_;
};

}  // namespace

fs::path gather_files(Repository& repository, const Revision& revision, std::string_view tag,
                      Fetch fetch, FileSource source) {
  Gatherer gatherer(repository, revision, fetch, source);
  const bool is_gguf = !tag.empty() || has_only_gguf(revision.files);
  return is_gguf ? gatherer.gather_gguf(tag) : gatherer.gather_folder();
}

}  // namespace lanner
