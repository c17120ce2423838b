#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/dialects.h"

// Fill-in-the-middle: prompts for the text between two others, in the tokens that a model has for
// it.

namespace lanner {

struct OtherFile {
  std::string name, text;
};

struct Gap {
  std::string_view prefix, suffix;
  std::span<const OtherFile> other_files;  // the last is nearest; the first give way to the context
};

bool can_fill_in(const Tokenizer& tokenizer);

// Also adds the tokens that end a middle to `request`. All the texts stay text. Rejects `field` if
// the model has no such tokens.
std::vector<Token> fill_in_prompt(const Gap& gap, const RequestField& field,
                                  const ServedModel& model, Request& request);

}  // namespace lanner
