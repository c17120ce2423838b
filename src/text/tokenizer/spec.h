#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/pre_tokenizer.h"
#include "text/tokenizer/vocabulary_spec.h"

namespace lanner {

class Config;
class GgufMetadata;

// A special token around a pair of texts, or the place of one of the two.
struct PairPart {
  Token token;
  int32_t type = 0;
};
inline constexpr Token kFirstText = -1, kSecondText = -2;

inline std::vector<PairPart> bert_pair(Token start, Token separator) {
  return {{start}, {kFirstText}, {separator}, {kSecondText, 1}, {separator, 1}};
}

inline std::vector<PairPart> roberta_pair(Token start, Token separator) {
  return {{start}, {kFirstText}, {separator}, {separator}, {kSecondText}, {separator}};
}

// A tokenizer as its file describes it, in the order in which the parts act on a text.
struct TokenizerSpec {
  std::vector<AddedToken> added;
  std::vector<NormalizerStep> normalizer;
  std::vector<PreTokenizerStep> pre_tokenizer;
  VocabularySpec vocabulary;
  std::vector<Token> prefix, suffix;  // what add_special puts around a text
  std::vector<PairPart> pair = {{kFirstText, 0}, {kSecondText, 1}};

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

// For a folder with no tokenizer.json: Mistral's tekken.json, and Kimi's tiktoken.model with its
// tokenizer_config.json.
TokenizerSpec read_tekken(std::string_view text);
TokenizerSpec read_tiktoken(const std::string& text, const Config& settings);
// The pattern that cuts a text into words for Kimi.
std::string kimi_words();

}  // namespace lanner
