#include "engine/options.h"

#include <algorithm>
#include <filesystem>

#include "base/error.h"
#include "base/option_name.h"
#include "engine/load/tensor_parallel.h"

namespace lanner {

void check_options(const EngineOptions& options) {
  if (options.draft_tokens > 0 && options.draft == kNoDraft) {
    fail("{} has no use with {}", option_name("draft_tokens"), option_setting("draft", kNoDraft));
  }
  if (!options.mmproj.empty() && !options.vision) {
    fail("{} and {} do not go together", option_name("mmproj"), option_name("no_vision"));
  }
  if (!options.mmproj.empty() && !std::filesystem::exists(options.mmproj)) {
    fail("{}: no such file", option_setting("mmproj", options.mmproj));
  }
  if (std::ssize(options.adapters) > kMaxAdapters) {
    fail("a model may have at most {} adapters, not {}", kMaxAdapters, options.adapters.size());
  }
  for (const NamedAdapter& adapter : options.adapters) {
    if (std::ranges::count(options.adapters, adapter.name, &NamedAdapter::name) == 1) continue;
    fail("two adapters are named {}; give each {} as NAME=PATH", adapter.name, option_name("lora"));
  }
  if (options.kv_disk_bytes > 0 && options.kv_disk.empty()) {
    fail("{} needs {}", option_name("kv_disk_size"), option_name("kv_disk"));
  }
  if (options.kv_host_memory_bytes > 0 || !options.kv_disk.empty()) {
    const std::string name = option_name(options.kv_disk.empty() ? "kv_host_memory" : "kv_disk");
    if (uses_ranks(options)) fail("{} cannot go with {}", name, option_name("tensor_parallel"));
    if (!options.prefix_cache) fail("{} cannot go with {}", name, option_name("no_prefix_cache"));
  }
  if (!options.chat_template_file.empty() && !std::filesystem::exists(options.chat_template_file)) {
    fail("{}: no such file", option_setting("chat_template", options.chat_template_file));
  }
}

}  // namespace lanner
