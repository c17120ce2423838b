#pragma once

#include <string>
#include <string_view>

#include "text/reply/reply_format.h"

namespace lanner {

// Enough of a template for its format to be recognized.
inline constexpr const char* kPlain = "";
inline constexpr const char* kHermes = "<think> <tool_call>";
inline constexpr const char* kXml = "<think> <tool_call> <function= <parameter=";
inline constexpr const char* kLlama = "<|start_header_id|>";
inline constexpr const char* kMistralList = "[TOOL_CALLS][";
inline constexpr const char* kMistral = "[TOOL_CALLS] [ARGS] [THINK]";
inline constexpr const char* kGemma = "<|tool_call>";
inline constexpr const char* kHarmony = "<|channel|> <|message|>";
inline constexpr const char* kGlm = "<think> <tool_call> <arg_key>";
inline constexpr const char* kGlmLines = "<think> <tool_call> <arg_key></arg_key>\n";
inline constexpr const char* kDeepSeek = "<think> <｜tool▁calls▁begin｜>";
inline constexpr const char* kFencedDeepSeek = "<think> <｜tool▁calls▁begin｜> ```json";
inline constexpr const char* kKimi = "<think> <|tool_call_argument_begin|>";
inline constexpr const char* kGranite = "<think> <|start_of_role|> <|tool_call|>";
inline constexpr const char* kPhi = "<|/tool|>";
inline constexpr const char* kNemotron = "<think> <TOOLCALL>";

// Has the special tokens of every format.
const Tokenizer& test_tokenizer();

struct Asked {
  const char* chat_template;
  std::string fields = "{}";  // replace those of a request that offers the tools f and g
  std::string prompt = "";
  std::optional<Rule> content = std::nullopt;

  ReplyPlan plan() const;
};

// The reply's events when it comes in pieces of this many bytes, with neighbours of one kind
// joined. Checks that the arguments of every finished call are valid JSON.
std::vector<ReplyEvent> events_of(const ReplyPlan& plan, std::string_view reply, size_t piece_bytes,
                                  bool cut_off = false);
// The same as text, such as "R:why|C:words|f({})".
std::string parse(const ReplyPlan& plan, std::string_view reply, size_t piece_bytes = SIZE_MAX,
                  bool cut_off = false);

}  // namespace lanner
