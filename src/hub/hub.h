#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace lanner {

enum class Fetch : uint8_t {
  TextOnly,  // the tokenizer and template need no weights
  Everything,
  Checked,  // everything, with each cached file compared with the hub's, and replaced if it differs
  Adapter,  // a LoRA adapter, and no model that may lie beside it
};

// The folder or GGUF file that MODEL names: a local path, or `owner/name[:TAG][@REVISION]` on the
// Hugging Face hub, whose files are downloaded into Hugging Face's cache if it lacks them. A
// family, format or tokenizer that lanner lacks is refused before any weights are downloaded. If
// the newest revision cannot be fetched, stored or run, a whole cached one is used, with a warning.
std::filesystem::path locate_model(std::string_view model, Fetch fetch = Fetch::Everything);
// The same for a model that is known to be here already.
std::filesystem::path locate_model_offline(std::string_view model);

}  // namespace lanner
