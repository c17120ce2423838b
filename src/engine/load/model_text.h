#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "checkpoint/model_files.h"
#include "media/image_file.h"
#include "text/chat/chat_template.h"
#include "text/reply/reply_format.h"
#include "text/tokenizer/tokenizer.h"

namespace lanner {

struct Tower;

// All that a model needs to turn text into tokens and back. Any number of threads may share one.
struct ModelText {
  // Reads no weights. An empty `chat_template_file` takes the model's own template.
  ModelText(const ModelFiles& files, const std::string& chat_template_file);

  // The prompt of a conversation; see ChatTemplate::render. No image is decoded.
  std::vector<Token> encode_chat(const Json& chat, std::span<const ImageFile> images = {}) const;

  Tokenizer tokenizer;
  ChatTemplate chat_template;
  ReplyFormat reply_format;
  std::string why_no_images = "this model reads only text";  // empty if it sees them
  std::shared_ptr<const Tower> tower;
  GenerationDefaults defaults;  // its eos_tokens include the tokenizer's
};

}  // namespace lanner
