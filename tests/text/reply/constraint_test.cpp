#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "base/error.h"
#include "base/json.h"
#include "text/grammar/grammar.h"
#include "text/reply/reply_formats.h"
#include "text/tokenizer/tokenizer.h"

namespace lanner {
namespace {

Token end_token() { return *test_tokenizer().find("<eos>"); }

const GrammarVocabulary& vocabulary() {
  static const GrammarVocabulary shared(test_tokenizer(), test_tokenizer().size(),
                                        std::vector{end_token()});
  return shared;
}

Grammar grammar_of(const Asked& asked) {
  return Grammar(asked.plan().constraint().value(), vocabulary());
}

bool matches(const Grammar& grammar, const std::string& reply) {
  GrammarMatcher matcher(grammar);
  return std::ranges::all_of(test_tokenizer().encode(reply),
                             [&](Token token) { return matcher.advance(token); }) &&
         matcher.complete();
}

bool allows(const Asked& asked, const std::string& reply) {
  return matches(grammar_of(asked), reply);
}

// How a model of one format writes things.
struct Writing {
  const char* chat_template;
  std::string reasoning, before_content;
  std::string call_f, bad_call_f, call_g;  // the bad one lacks the required argument
  std::string two_calls;                   // empty if there is no such thing
};

const std::string kHermesG = "<tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>";
const std::string kXmlG = "<tool_call>\n<function=g>\n</function>\n</tool_call>";
const std::string kLlamaG = R"({"name": "g", "parameters": {}})";
const std::string kGemmaG = "<|tool_call>call:g{}<tool_call|>";

// For a format whose calls are `head` NAME `middle` ARGUMENTS `tail`, between `open` and `close`.
Writing json_writing(const char* chat_template, const std::string& open, const std::string& head,
                     const std::string& middle, const std::string& tail,
                     const std::string& separator, const std::string& close) {
  const auto call = [&](const char* name, const char* arguments) {
    return head + name + middle + arguments + tail;
  };
  return {chat_template,
          chat_template == kPhi ? "" : "<think>Hm.</think>",
          "",
          open + call("f", R"({"s": "x", "u": "C"})") + close,
          open + call("f", "{}") + close,
          open + call("g", "{}") + close,
          open + call("g", "{}") + separator + call("g", "{}") + close};
}

Writing list_writing(const char* chat_template, const std::string& open, const std::string& close) {
  return json_writing(chat_template, open, R"({"name": ")", R"(", "arguments": )", "}", ", ",
                      close);
}

Writing glm_writing(const char* chat_template, const std::string& gap) {
  const auto argument = [&](const char* key, const char* value) {
    return str("<arg_key>{}</arg_key>{}<arg_value>{}</arg_value>{}", key, gap, value, gap);
  };
  const auto call = [&](const char* name, const std::string& arguments = "") {
    return str("<tool_call>{}{}{}</tool_call>", name, gap, arguments);
  };
  return {chat_template,
          "<think>Hm.</think>" + gap,
          "",
          call("f", argument("s", "x") + argument("u", "C")),
          call("f"),
          call("g"),
          call("g") + gap + call("g")};
}

const Writing kWritings[] = {
    glm_writing(kGlm, ""),
    glm_writing(kGlmLines, "\n"),
    json_writing(kDeepSeek, "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>",
                 "<｜tool▁call▁end｜>", "", "<｜tool▁calls▁end｜>"),
    json_writing(kFencedDeepSeek, "<｜tool▁calls▁begin｜>",
                 "<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n",
                 "\n```<｜tool▁call▁end｜>", "\n", "<｜tool▁calls▁end｜>"),
    json_writing(kKimi, "<|tool_calls_section_begin|>", "<|tool_call_begin|>functions.",
                 ":12<|tool_call_argument_begin|>", "<|tool_call_end|>", "",
                 "<|tool_calls_section_end|>"),
    list_writing(kGranite, "<|tool_call|>[", "]"),
    list_writing(kPhi, "<|tool_call|>[", "]<|/tool_call|>"),
    list_writing(kNemotron, "<TOOLCALL>[", "]</TOOLCALL>"),
    {kHermes, "<think>\nHm.\n</think>\n\n", "",
     "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"s\": \"x\", \"u\": \"C\"}}\n</tool_call>",
     "<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>", kHermesG,
     kHermesG + "\n" + kHermesG},
    {kXml, "<think>\nHm.\n</think>\n\n", "",
     "<tool_call>\n<function=f>\n<parameter=s>\nx\n</parameter>\n<parameter=u>\nC\n</parameter>\n"
     "</function>\n</tool_call>",
     "<tool_call>\n<function=f>\n</function>\n</tool_call>", kXmlG, kXmlG + "\n" + kXmlG},
    {kLlama, "", "", R"(<|python_tag|>{"name": "f", "parameters": {"s": "x", "u": "C"}})",
     R"({"name": "f", "parameters": {}})", kLlamaG, kLlamaG + "; " + kLlamaG},
    {kMistralList, "", "",
     R"([TOOL_CALLS][{"name": "f", "arguments": {"s": "x", "u": "C"}, "id": "abcdefgh1"}])",
     R"([TOOL_CALLS][{"name": "f", "arguments": {}}])",
     R"([TOOL_CALLS][{"name": "g", "arguments": {}}])",
     R"([TOOL_CALLS][{"name": "g", "arguments": {}}, {"name": "g", "arguments": {}}])"},
    {kMistral, "[THINK]Hm.[/THINK]", "",
     R"([TOOL_CALLS]f[CALL_ID]abcdefgh1[ARGS]{"s": "x", "u": "C"})", "[TOOL_CALLS]f[ARGS]{}",
     "[TOOL_CALLS]g[ARGS]{}", "[TOOL_CALLS]g[ARGS]{}[TOOL_CALLS]g[ARGS]{}"},
    {kGemma, "<|channel>thought\nHm.\n<channel|>", "",
     "<|tool_call>call:f{s:<|\"|>x<|\"|>,u:<|\"|>C<|\"|>}<tool_call|>",
     "<|tool_call>call:f{}<tool_call|>", kGemmaG, kGemmaG + kGemmaG},
    {kHarmony, "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
     "<|channel|>final<|message|>",
     R"(<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"s": "x", "u": "C"})",
     "<|channel|>commentary to=functions.f<|message|>{}",
     " to=functions.g<|channel|>commentary json<|message|>{}", ""},
};

const char* const kRequired = R"({"tool_choice": "required"})";
const char* const kOnlyF = R"({"tool_choice": {"type": "function", "function": {"name": "f"}}})";
const char* const kStrictF = R"({"tools": [{"function": {"name": "g"}}, {"function": {"name": "f",
    "strict": true, "parameters": {"properties": {"s": {}, "u": {}}, "required": ["s"]}}}]})";
const char* const kMayCallG = R"({"tool_choice": {"type": "allowed_tools",
    "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "g"}}]}}})";

TEST(ReplyConstraint, FollowsTheToolSettings) {
  for (const Writing& writing : kWritings) {
    EXPECT_FALSE(Asked{writing.chat_template}.plan().constraint());
    const std::string replies[] = {writing.before_content + "Hello.", writing.call_f,
                                   writing.bad_call_f, writing.call_g, writing.two_calls};
    const std::pair<const char*, std::string> cases[] = {
        {kRequired, "nynyy"},
        {kOnlyF, "nynnn"},
        {kStrictF, "yynyy"},
        {kMayCallG, "ynnyy"},
        {R"({"parallel_tool_calls": false})", "yyyyn"},
        {R"({"tool_choice": "none"})", "ynnnn"}};
    for (const auto& [fields, allowed] : cases) {
      const Grammar grammar = grammar_of({writing.chat_template, fields});
      for (size_t i = 0; i < std::size(replies) && !replies[i].empty(); ++i) {
        for (const std::string& reply : {replies[i], writing.reasoning + replies[i]}) {
          EXPECT_EQ(matches(grammar, reply), allowed[i] == 'y') << fields << reply;
        }
      }
    }
  }
}

// `text` with the first occurrences of two of its parts exchanged.
std::string exchanged(const std::string& text, std::string_view first, std::string_view second) {
  const size_t a = text.find(first), b = text.find(second, a);
  return str("{}{}{}{}{}", text.substr(0, a), second,
             text.substr(a + first.size(), b - a - first.size()), first,
             text.substr(b + second.size()));
}

TEST(ReplyConstraint, TakesArgumentsInAnyOrderButEachOnce) {
  for (const Writing& writing : kWritings) {
    const std::string_view format = writing.chat_template;
    std::pair<std::string, std::string> members{R"("s": "x")", R"("u": "C")"};
    if (format == kXml) members = {"s>\nx", "u>\nC"};
    if (format == kGlm) members = {"s</arg_key><arg_value>x", "u</arg_key><arg_value>C"};
    if (format == kGlmLines) members = {"s</arg_key>\n<arg_value>x", "u</arg_key>\n<arg_value>C"};
    if (format == kGemma) members = {"s:<|\"|>x", "u:<|\"|>C"};
    const auto& [s, u] = members;
    std::string twice = writing.call_f;
    twice.replace(twice.find(u), u.size(), s);
    for (const char* fields : {kOnlyF, kStrictF}) {
      const Asked asked{writing.chat_template, fields};
      const std::string reordered = exchanged(writing.call_f, s, u);
      EXPECT_TRUE(allows(asked, reordered)) << reordered;
      EXPECT_EQ(parse(asked.plan(), reordered, 1), R"(f({"u": "C", "s": "x"}))");
      EXPECT_FALSE(allows(asked, twice)) << twice;
    }
  }
}

std::string xml_call(const std::string& key, const std::string& value) {
  return str(
      "<tool_call>\n<function=f>\n<parameter={}>\n{}\n</parameter>\n</function>\n</tool_call>", key,
      value);
}

TEST(ReplyConstraint, AForcedValueMayHoldClosingTags) {
  const Asked asked{kXml, kOnlyF, "<think>\n"};
  const std::string value = "<job>\n<parameter>\nx\n</parameter>\n</job></parameter><parameter=n>";
  for (const std::string reasoning : {"a</think>", "a\n"}) {
    EXPECT_TRUE(allows(asked, reasoning + xml_call("s", value)));
    EXPECT_EQ(parse(asked.plan(), reasoning + xml_call("s", value), 1),
              "R:a|f({\"s\": " + dump_json(value) + "})");
  }
}

TEST(ReplyConstraint, OnlyAStrictToolIsRefusedForWhatCannotBeEnforced) {
  const auto fields = [](bool strict) {
    return str(
        R"({{"tool_choice": "required", "tools": [{{"function": {{"name": "f", "strict": {}, "parameters": {}}}}}]}})",
        strict,
        R"({"oneOf": [{"required": ["n"], "properties": {"n": {"type": "integer"}}},
                  {"required": ["a"], "properties": {"a": {"type": "array", "uniqueItems": true}}}]})");
  };
  const Asked asked{kXml, fields(false)};
  EXPECT_TRUE(allows(asked, xml_call("n", "1")));
  EXPECT_TRUE(allows(asked, xml_call("a", "[1]")));
  EXPECT_FALSE(allows(asked, xml_call("n", "[1]")));
  EXPECT_FALSE(allows(asked, xml_call("z", "1")));
  EXPECT_THROW(allows({kXml, fields(true)}, ""), InvalidRequest);
}

TEST(ReplyConstraint, ContentIsHeldToItsRuleOnlyAfterReasoning) {
  const std::string json = R"({"a": "<tool_call>[TOOL_CALLS]<|end|>"})";
  for (const Writing& writing : kWritings) {
    const Asked asked{writing.chat_template, "{}", "", Rule::any_json_object()};
    const std::string start = writing.reasoning + writing.before_content;
    EXPECT_TRUE(allows(asked, start + R"({"a": 1})")) << start;
    EXPECT_TRUE(allows(asked, writing.reasoning + writing.call_g)) << start;
    EXPECT_FALSE(allows(asked, start + "Hello.")) << start;
    EXPECT_EQ(parse(asked.plan(), start + json, 1),
              (writing.reasoning.empty() ? "C:" : "R:Hm.|C:") + json);
  }
  const Asked open{kHermes, "{}", "<think>\n", Rule::regex("[0-9]+")};
  EXPECT_TRUE(allows(open, "Free.</think>\n\n42"));
  EXPECT_FALSE(allows(open, "42"));
  const Asked closed{kHermes, "{}", "</think>\n\n", Rule::regex("[0-9]+")};
  EXPECT_TRUE(allows(closed, "42"));
  EXPECT_FALSE(allows(closed, "<think></think>42"));
}

// A walk through the grammar that spells whole markups often enough to get out of free text.
std::string random_reply(const Grammar& grammar, std::mt19937& random) {
  static const std::string kPhrases[] = {"\n</parameter>\n<parameter=",
                                         "\n</parameter>\n</function>",
                                         "<|\"|>",
                                         "</arg_value><arg_key>",
                                         "</arg_value></tool_call>",
                                         "</arg_value>\n<arg_key>",
                                         "</arg_value>\n</tool_call>",
                                         "\"",
                                         "</think>",
                                         "[/THINK]",
                                         "<channel|>",
                                         "<|end|>",
                                         "}",
                                         "]",
                                         ","};
  GrammarMatcher matcher(grammar);
  std::vector<uint32_t> mask(vocabulary().mask_words());
  std::string reply;
  while (!matcher.complete() && reply.size() < 20'000) {
    std::vector<Token> tokens = test_tokenizer().encode(kPhrases[random() % std::size(kPhrases)]);
    if (random() % 2) {
      matcher.fill_mask(mask);
      // Bytes past ASCII only where markup demands them.
      std::vector<Token> allowed, others;
      for (Token token = 0; token < test_tokenizer().size(); ++token) {
        if ((mask[token / 32] >> token % 32 & 1) == 0) continue;
        (token < 0x80 || token > 0xff ? allowed : others).push_back(token);
      }
      if (allowed.empty()) allowed = others;
      tokens = {allowed.at(random() % allowed.size())};
    }
    for (const Token token : tokens) {
      if (!matcher.advance(token)) break;
      reply += test_tokenizer().bytes(token);
    }
  }
  return reply;
}

TEST(ReplyConstraint, WhateverAForcedCallMaySayParsesToItsSchema) {
  std::mt19937 random(1);
  for (const Writing& writing : kWritings) {
    const ReplyPlan plan = Asked{writing.chat_template, kOnlyF}.plan();
    const Grammar grammar(*plan.constraint(), vocabulary());
    for (int round = 0; round < 15; ++round) {
      const std::string reply = random_reply(grammar, random), events = parse(plan, reply, 3);
      const size_t start = events.rfind("f({") + 2;
      ASSERT_TRUE(start >= 2 && events.ends_with("})")) << reply;
      const Json arguments = parse_json(events.substr(start, events.size() - start - 1), reply);
      const Json unit = arguments.value("u", Json("C")), flag = arguments.value("b", Json());
      EXPECT_TRUE(arguments.at("s").is_string() && arguments.value("n", Json(0)).is_number() &&
                  (unit == "C" || unit == "F") && (flag.is_null() || flag.is_boolean()) &&
                  arguments.value("a", Json::array()).is_array())
          << reply;
    }
  }
}

}  // namespace
}  // namespace lanner
