#include "engine/options.h"

#include <filesystem>

#include "base/error.h"
#include "base/option_name.h"
#include "engine/load/tensor_parallel.h"

namespace lanner {

void check_options(const EngineOptions& options) {
  if (options.draft_tokens > 0 && options.draft.empty()) {
    fail("{} needs {}", option_name("draft_tokens"), option_name("draft"));
  }
  if (uses_ranks(options) && !options.draft.empty() && options.draft != kNgramDraft) {
    fail("with {}, {} can only be ngram", option_name("tensor_parallel"), option_name("draft"));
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
