// tokenizer_driver MODEL: prints the special ids, then answers each line of standard input.
//   in:  x<text in hex> <add_special> [<begin> <end> of a range from the request]...
//   out: x<the decoded ids in hex> <ids>...

#include <iostream>
#include <sstream>

#include "base/error.h"
#include "checkpoint/model_files.h"
#include "text/tokenizer/tokenizer.h"

namespace lanner {
namespace {

constexpr std::string_view kDigits = "0123456789abcdef";

void answer(const Tokenizer& tokenizer, std::istringstream request) {
  std::string hex, text;
  bool add_special = false;
  request >> hex >> add_special;
  for (size_t i = 1; i + 1 < hex.size(); i += 2) {
    text += static_cast<char>(kDigits.find(hex[i]) << 4 | kDigits.find(hex[i + 1]));
  }
  std::vector<ByteRange> ranges;
  for (ByteRange range; request >> range.begin >> range.end;) ranges.push_back(range);

  const auto tokens = tokenizer.encode(text, {.add_special = add_special, .from_request = ranges});
  std::cout << 'x';
  for (const uint8_t byte : tokenizer.decode(tokens, {.keep_special = true, .starts_text = true})) {
    std::cout << kDigits[byte >> 4] << kDigits[byte & 15];
  }
  for (const Token token : tokens) std::cout << ' ' << token;
  std::cout << '\n';
}

}  // namespace
}  // namespace lanner

int main(int argc, char** argv) try {
  using namespace lanner;
  if (argc != 2) return 2;
  std::ios::sync_with_stdio(false);
  const Tokenizer tokenizer = Tokenizer::load(ModelFiles(argv[1]));
  for (const auto id : {tokenizer.bos(), tokenizer.eos(), tokenizer.pad()}) {
    std::cout << id.value_or(-1) << ' ';
  }
  for (const Token token : tokenizer.end_tokens()) std::cout << token << ' ';
  std::cout << '\n';
  for (std::string line; std::getline(std::cin, line);) answer(tokenizer, std::istringstream(line));
} catch (const lanner::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
