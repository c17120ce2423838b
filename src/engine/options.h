#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "program/backend.h"

namespace lanner {

inline constexpr int kMaxThreads = 1024;
inline constexpr int kMaxContext = 1 << 24;
inline constexpr int kMaxBatch = 4096;
inline constexpr int kMaxPrefillChunk = 65536;
inline constexpr int kMaxImageTokens = 16384;
inline constexpr int kMaxDraftTokens = 31;
inline constexpr int kMaxAdapters = 256;
inline constexpr std::string_view kAutoDraft = "auto", kNoDraft = "none", kNgramDraft = "ngram",
                                  kMtpDraft = "mtp";

// How much of the device an engine takes, unless the options below say otherwise.
enum class Workload : uint8_t {
  Single,  // one sequence at a time, and a cache that holds its context
  Many,    // a full batch, and a cache that may take most of the free memory
  Shared,  // a full batch, and a context and cache that leave room for other models
};

struct NamedAdapter {
  std::string name;    // by default, its source as it was typed
  std::string source;  // a hub id, a PEFT folder or a GGUF file
};

// A zero or an empty value asks for the default. api/options.cpp has each one's name and range.
struct EngineOptions {
  std::string model;            // a hub id, a folder or a GGUF file
  std::string device = "auto";  // auto, cpu, cuda[:N], vulkan[:N] or reference
  int threads = 0;
  int context = 0;       // positions in a sequence; the model's own, cut to what fits
  std::string quantize;  // a mix, applied at load
  std::optional<KvType> kv_type;
  int64_t kv_memory_bytes = 0;
  int max_batch = 0;
  int prefill_chunk = 0;  // rows in a step
  bool prefix_cache = true;
  std::string chat_template_file;
  bool deterministic = false;
  std::string draft{kAutoDraft};  // one of the words above, a draft head, or a small model
  int draft_tokens = 0;           // the most that one step checks for a sequence
  int tensor_parallel = 0;
  int64_t gpu_memory_bytes = 0;  // what does not fit in it stays on the CPU
  bool vision = true;
  std::string mmproj;       // a tower's GGUF; by default, the one beside the model
  int image_tokens = 4096;  // a larger image is scaled down to about this many
  // Prefixes are also kept in so much host memory and, if there is a folder, on disk.
  int64_t kv_host_memory_bytes = 0;
  std::string kv_disk;
  int64_t kv_disk_bytes = 0;
  std::vector<NamedAdapter> adapters;
  Workload workload = Workload::Many;
  int max_waiting = 4096;  // requests in the queue; past it, submit throws Overloaded

  bool has_auto_draft() const { return draft.empty() || draft == kAutoDraft; }
};

// Throws if two options do not go together, or a file is missing.
void check_options(const EngineOptions& options);

// In the order of KvType.
inline constexpr std::array kKvTypeNames = {"f32", "f16", "bf16", "q8", "fp8"};
inline std::string_view kv_type_name(KvType type) {
  return kKvTypeNames[static_cast<size_t>(type)];
}

}  // namespace lanner
