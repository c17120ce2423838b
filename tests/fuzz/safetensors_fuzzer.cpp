// The input is a folder: config.json, a shard's header, the index and generation_config.json.

#include <string>

#include "checkpoint/safetensors.h"
#include "fuzz/fuzzing.h"
#include "fuzz/loading.h"

void lanner::fuzz(std::string_view input) {
  const std::vector<std::string_view> parts = split_input(input, 4);
  const uint64_t header_bytes = parts[1].size();
  std::string shard(reinterpret_cast<const char*>(&header_bytes), sizeof header_bytes);
  write_scratch("config.json", parts[0]);
  write_scratch("shard.safetensors", shard.append(parts[1]), kTensorZeros);
  write_scratch(kSafetensorsIndex, parts[2]);
  write_scratch("generation_config.json", parts[3]);
  load_model(ModelFiles(scratch_folder()));
}
