// The input is tokenizer.json, tokenizer_config.json, special_tokens_map.json and a text.

#include "checkpoint/model_files.h"
#include "fuzz/tokenizing.h"

void lanner::fuzz(std::string_view input) {
  const std::vector<std::string_view> parts = split_input(input, 4);
  write_scratch("tokenizer.json", parts[0]);
  write_scratch("tokenizer_config.json", parts[1]);
  write_scratch("special_tokens_map.json", parts[2]);
  tokenize_and_back(Tokenizer::load(ModelFiles(scratch_folder())), parts[3]);
}
