#include "engine/options.h"

#include <filesystem>

#include "base/error.h"
#include "base/option_name.h"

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
  if (!options.chat_template_file.empty() && !std::filesystem::exists(options.chat_template_file)) {
    fail("{}: no such file", option_setting("chat_template", options.chat_template_file));
  }
}

}  // namespace lanner
