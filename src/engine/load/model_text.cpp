#include "engine/load/model_text.h"

#include <algorithm>

#include "base/log.h"
#include "base/os/input_file.h"
#include "engine/images/image_prompt.h"
#include "engine/options.h"

namespace lanner {
namespace {

constexpr int64_t kMaxTemplateFileBytes = 1 << 20;

ChatTemplate load_template(const ModelFiles& files, const std::string& file,
                           const Tokenizer& tokenizer) {
  if (file.empty()) return ChatTemplate::load(files, tokenizer);
  return ChatTemplate::from_source(read_file(file, kMaxTemplateFileBytes), file, tokenizer);
}

}  // namespace

ModelText::ModelText(const ModelFiles& files, const std::string& chat_template_file)
    : tokenizer(Tokenizer::load(files)),
      chat_template(load_template(files, chat_template_file, tokenizer)),
      reply_format(chat_template.source(), tokenizer, chat_template.sample_call()),
      defaults(files.generation_defaults()) {
  if (!reply_format.reads_calls()) {
    log_warning(
        "the chat template writes tool calls in a form that lanner cannot read, so requests with "
        "tools will be refused");
  }
  std::vector<Token>& ends = defaults.eos_tokens;
  for (const Token token : tokenizer.end_tokens()) {
    if (std::ranges::find(ends, token) == ends.end()) ends.push_back(token);
  }
}

std::vector<Token> ModelText::encode_chat(const Json& chat,
                                          std::span<const ImageFile> images) const {
  const MarkedText text = chat_template.render(chat).text;
  return images.empty() ? tokenizer.encode(text)
                        : expand_images(*this, text, images, kMaxContext).tokens;
}

}  // namespace lanner
