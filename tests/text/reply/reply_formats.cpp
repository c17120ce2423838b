#include "text/reply/reply_formats.h"

#include <gtest/gtest.h>

#include "base/json.h"
#include "text/tokenizer/byte_tokenizer.h"
#include "text/tokenizer/utf8.h"

namespace lanner {

const Tokenizer& test_tokenizer() {
  static const Tokenizer tokenizer = byte_tokenizer({}, {"<|python_tag|>",
                                                         "[TOOL_CALLS]",
                                                         "[ARGS]",
                                                         "[CALL_ID]",
                                                         "[THINK]",
                                                         "[/THINK]",
                                                         "<|tool_call>",
                                                         "<tool_call|>",
                                                         "<|\"|>",
                                                         "<|channel>",
                                                         "<channel|>",
                                                         "<|start|>",
                                                         "<|channel|>",
                                                         "<|constrain|>",
                                                         "<|message|>",
                                                         "<|end|>",
                                                         "<|tool_call|>",
                                                         "<|/tool_call|>",
                                                         "<|tool_call_begin|>",
                                                         "<|tool_call_end|>",
                                                         "<｜tool▁sep｜>",
                                                         "<eos>"});
  return tokenizer;
}

ReplyPlan Asked::plan() const {
  Json request = parse_json(R"({"tools": [
    {"type": "function", "function": {"name": "f", "parameters": {
      "type": "object", "required": ["s"], "additionalProperties": false,
      "$defs": {"unit": {"enum": ["C", "F"]}},
      "properties": {
        "s": {"type": "string"}, "n": {"type": "integer"}, "u": {"$ref": "#/$defs/unit"},
        "b": {"anyOf": [{"type": "boolean"}, {"type": "null"}]}, "m": {"type": ["string", "null"]},
        "a": {"type": "array", "items": {"type": "string"}}}}}},
    {"type": "function", "function": {"name": "g"}}]})",
                            "the tools");
  request.update(parse_json(fields, "the fields"));
  return ReplyFormat(chat_template, test_tokenizer()).plan(request, prompt, content);
}

using Kind = ReplyEvent::Kind;

std::vector<ReplyEvent> events_of(const ReplyPlan& plan, std::string_view reply, size_t piece_bytes,
                                  bool cut_off) {
  std::vector<ReplyEvent> joined;
  const auto add = [&](const std::vector<ReplyEvent>& events) {
    for (const ReplyEvent& event : events) {
      EXPECT_TRUE(!event.text.empty() && valid_utf8_prefix(event.text) == event.text.size());
      if (joined.empty() || joined.back().kind != event.kind || event.kind == Kind::ToolCall) {
        joined.push_back({event.kind});
      }
      joined.back().text += event.text;
    }
  };
  const auto parser = plan.make_parser();
  while (!reply.empty()) {
    size_t size = std::min(piece_bytes, reply.size());
    while (size < reply.size() && (reply[size] & 0xc0) == 0x80) ++size;
    add(parser->push(reply.substr(0, size)));
    reply.remove_prefix(size);
  }
  add(parser->finish(cut_off));
  EXPECT_TRUE(cut_off || !parser->left_call_unfinished());
  for (const ReplyEvent& event : joined) {
    if (event.kind != Kind::Arguments) continue;
    const bool unfinished = &event == &joined.back() && parser->left_call_unfinished();
    EXPECT_EQ(Json::accept(event.text), !unfinished) << event.text;
  }
  return joined;
}

std::string parse(const ReplyPlan& plan, std::string_view reply, size_t piece_bytes, bool cut_off) {
  std::string text;
  for (const ReplyEvent& event : events_of(plan, reply, piece_bytes, cut_off)) {
    if (!text.empty() && event.kind != Kind::Arguments) text += "|";
    switch (event.kind) {
      case Kind::Content: text += "C:" + event.text; break;
      case Kind::Reasoning: text += "R:" + event.text; break;
      case Kind::ToolCall: text += event.text; break;
      case Kind::Arguments: text += "(" + event.text + ")"; break;
    }
  }
  return text;
}

}  // namespace lanner
