// Parses the ASCII reply on standard input four bytes at a time, for the chat template in argv[1].
// Prints the processor's seconds, and the MiB that the parser holds at the end.

#include <malloc.h>

#include <ctime>
#include <iostream>
#include <iterator>

#include "base/json.h"
#include "text/reply/reply_format.h"
#include "text/tokenizer/byte_tokenizer.h"

using namespace lanner;

namespace {

double allocated_mib() {
  const struct mallinfo heap = mallinfo();
  return (heap.uordblks + heap.hblkhd) / 1048576.0;
}

}  // namespace

int main(int, char** argv) {
  const std::string reply(std::istreambuf_iterator(std::cin), {});
  const Json request = parse_json(R"({"tools": [{"function": {"name": "f"}}]})", "the request");
  const auto parser = ReplyFormat(argv[1], byte_tokenizer({}, {})).plan(request, "").make_parser();

  const double memory = allocated_mib();
  const std::clock_t start = std::clock();
  for (size_t at = 0; at < reply.size(); at += 4)
    parser->push(std::string_view(reply).substr(at, 4));
  parser->finish();
  const double seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  std::cout << '[' << seconds << ", " << allocated_mib() - memory << "]\n";
}
