#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/pre_tokenizer.h"

namespace lanner {

class GgufMetadata;

// A tokenizer as its file describes it, in the order in which the parts act on a text.
struct TokenizerSpec {
  std::vector<AddedToken> added;
  std::vector<NormalizerStep> normalizer;
  std::vector<PreTokenizerStep> pre_tokenizer;
  BpeSpec bpe;
  std::vector<Token> prefix, suffix;  // what add_special puts around a text

  Spelling spelling = Spelling::kByteLevel;
  bool adds_leading_space = false;
  std::optional<Token> bos, eos, pad;
  std::vector<Token> end_tokens;  // besides eos
};

// The contents of Hugging Face's files. Only the first is needed.
struct TokenizerFiles {
  std::string_view tokenizer;           // tokenizer.json
  std::string_view config;              // tokenizer_config.json
  std::string_view special_tokens_map;  // special_tokens_map.json
};

TokenizerSpec read_json_tokenizer(const TokenizerFiles& files);
TokenizerSpec read_gguf_tokenizer(const GgufMetadata& gguf);

}  // namespace lanner
