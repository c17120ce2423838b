#pragma once

#include <span>
#include <vector>

#include "engine/load/model_text.h"
#include "media/image_file.h"
#include "scheduler/prompt_span.h"

namespace lanner {

// A prompt in which each placeholder has become its image's rows, and the tokens around them.
struct ImagePrompt {
  std::vector<Token> tokens;
  std::vector<PromptSpan> spans;  // with no scopes yet
};

// Both need only the images' sizes. They throw InvalidRequest if the model sees no images or the
// prompt has another number of placeholders, and PromptTooLong past `context`.
ImagePrompt expand_images(const ModelText& model, const MarkedText& chat,
                          std::span<const ImageFile> images, int context);
ImagePrompt expand_images(const ModelText& model, std::span<const Token> prompt,
                          std::span<const ImageFile> images, int context);

}  // namespace lanner
