#include <gtest/gtest.h>

#include <random>

#include "base/error.h"
#include "base/json.h"
#include "text/chat/chat_template.h"
#include "text/reply/reply_formats.h"
#include "text/tokenizer/tokenizer.h"

namespace lanner {
namespace {

struct Case {
  Asked asked;
  std::string reply, events;
  bool cut_off = false;
};

const char* const kNoTools = R"({"tools": null})";

std::string xml(const std::string& parameters) {
  return "<tool_call>\n<function=f>\n" + parameters + "</function>\n</tool_call>";
}

std::string parameter(const std::string& key, const std::string& value) {
  return "<parameter=" + key + ">\n" + value + "\n</parameter>\n";
}

std::string hermes(const std::string& arguments) {
  return "<tool_call>\n{\"name\": \"f\", \"arguments\": " + arguments + "}\n</tool_call>";
}

// Q stands for the quote token.
std::string gemma(const std::string& arguments) {
  std::string call = "<|tool_call>call:f";
  for (const char c : arguments) call += c == 'Q' ? "<|\"|>" : std::string(1, c);
  return call + "<tool_call|>";
}

const char* const kOpenSchema = R"({"tools": [{"function": {"name": "f", "parameters":
    {"properties": {"s": {"type": "string"}}}}}]})";
const char* const kOneOf = R"({"tools": [{"function": {"name": "f", "parameters": {"oneOf": [
    {"properties": {"kind": {"const": "zip"}, "v": {"type": "string"}, "s": {"type": "string"}}},
    {"properties": {"kind": {"const": "count"}, "v": {"type": "integer"}}}]}}}]})";

Asked continuing(const std::string& message, const std::string& before = "") {
  return {
      kHermes,
      R"({"continue_final_message": true, "messages": [{"content": )" + dump_json(message) + "}]}",
      before + message};
}

const Case kCases[] = {
    {{kPlain, kNoTools}, " <think>é</think> <tool_call> \n", "C: <think>é</think> <tool_call> \n"},
    {{kPlain}, " \n", "C: \n"},

    {{kGlm},
     "\n<think>a</think>\nSo.\n<tool_call>g</tool_call> Done.",
     "R:a|C:So.|g({})|C:\n Done."},
    {{kGlm}, "Write <tool_call> tags.", "C:Write <tool_call> tags."},
    {{kGlm},
     "<tool_call>f<arg_key>s</arg_key><arg_value>7</arg_value><arg_key>n</arg_key><arg_value>7</"
     "arg_value></tool_call>Ok",
     R"(f({"s": "7", "n": 7})|C:Ok)"},
    {{kGlm}, "<tool_call>f<arg_key>s</arg_key><arg_value>a</tool_call>", R"(f({"s": "a"}))"},
    {{kGlm}, "<tool_call>f<arg_key>s</arg_key><arg_value>a</arg_value>", R"(f({"s": "a"}))"},
    {{kGlm}, "<tool_call>f<arg_key>s</arg_key><arg_value>ab", R"(f({"s": "ab))", true},
    {{kKimi},
     "So.<|tool_call_begin|>g:0<|tool_call_argument_begin|><|tool_call_end|>",
     "C:So.|g({})"},
    {{kFencedDeepSeek, "{}", "<think>\n"},
     "a</think><｜tool▁calls▁begin｜>function<｜tool▁sep｜>f\n```json\n{'s': 'x'\n```",
     R"(R:a|f({"s": "x"}))"},
    {{kGranite}, R"(<tool_call>[{"name": "g", "arguments": {}}])", "g({})"},
    {{kGranite}, "<response>a</response>", "C:<response>a</response>"},
    {{kGranite, "{}", "Write between <response></response>."},
     "<think>a</think><response>b</response>",
     "R:a|C:b"},
    {{kHermes}, "\n<think>\na\n\nb\n</think>\n\nc <thi \n", "R:a\n\nb|C:c <thi \n"},
    {{kHermes}, "<think>\n\n</think>\n\n", ""},
    {{kHermes}, "a<think>b</think>", "C:a<think>b</think>"},
    {{kHermes, "{}", "<think>\n"}, "a</think>b", "R:a|C:b"},
    {{kHermes, "{}", "<think>\n"}, "a</thi", "R:a</thi"},
    {{kHermes, "{}", "<think>\n\n</think>\n\n"}, "<think>a</think>b", "C:<think>a</think>b"},

    {{kHermes},
     "<think><tool_call></think>Sure.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"s\": "
     "\"é}\\\"</tool_call>\"}}\n</tool_call>\n<tool_call>{\"name\":\"g\"}</tool_call>\n",
     R"(R:<tool_call>|C:Sure.|f({"s": "é}\"</tool_call>"})|g({}))"},
    {{kHermes},
     R"(<tool_call>{"arguments": {"n": [1]}, "name": "h"}</tool_call> Done.)",
     R"(h({"n": [1]})|C:Done.)"},
    {{kHermes}, R"(<tool_call>{"name": "f", "arguments": "{\"n\": 1}"})", R"(f({"n": 1}))"},
    {{kHermes},
     "<tool_call>{\"name\": \"f\", \"arguments\": {\"s\": \"a\nb\"}</tool_call>",
     R"(f({"s": "a\nb"}))"},
    {{kHermes}, R"(<tool_call>{"name": "f", "arguments": {"s": "cu)", R"(f({"s": "cu))", true},
    {{kHermes}, R"(<tool_call>{"name": "f", "arguments": {"a": ["cu)", R"(f({"a": ["cu"]}))"},
    {{kHermes},
     hermes(R"({"s": "\d+ \u12 \ud83d \ud83d\ude00"})"),
     R"(f({"s": "\\d+ \\u12 \ufffd \ud83d\ude00"}))"},
    {{kHermes},
     R"(<tool_call>{{"name": "f", "arguments": {"s": "x"}}}</tool_call>)",
     R"(f({"s": "x"}))"},
    {{kHermes},
     R"(<tool_call>{{"name": "f", "arguments": {{"s": "x"}}}}</tool_call>)",
     R"(f({"s": "x"}))"},
    {{kHermes},
     hermes(R"-({"s": "say("hi", "}")", "n": 1})-"),
     R"-(f({"s": "say(\"hi\", \"}\")", "n": 1}))-"},
    {{kHermes},
     hermes(R"({"s": "d = {"n": "x", "m": "y"}"})"),
     R"(f({"s": "d = {\"n\": \"x\", \"m\": \"y\"}"}))"},
    {{kHermes},
     hermes(R"({'s': 'it's', b: True, 'a': [x, 'y',],})"),
     R"(f({"s": "it's", "b": true, "a": ["x", "y"]}))"},
    {{kHermes},
     hermes("{\"s\": \"x\"\n \"n\": 1\n \"b\": null}"),
     R"(f({"s": "x", "n": 1, "b": null}))"},
    {{kHermes}, hermes(R"({"s": "open})"), R"(f({"s": "open"}))"},
    {{kHermes},
     "<tool_call>{\"name\": \"g\"}\n{\"name\": \"g\"}</tool_call>{\"name\": \"g\"}",
     R"(g({})|g({})|C:{"name": "g"})"},
    {{kHermes}, hermes(R"({"s": "C:\dir\", "n": 3})"), R"(f({"s": "C:\\dir\\", "n": 3}))"},
    {{kHermes}, hermes(R"({"s": "C:\dir\"})"), R"(f({"s": "C:\\dir\\"}))"},
    {{kHermes}, hermes(R"({"s": "\d \"a\"}", "n": 3})"), R"(f({"s": "\\d \"a\"}", "n": 3}))"},
    {{kHermes},
     R"(<tool_call>{"s": "a", "name": "f", "id": 1, "n": 2}</tool_call>)",
     R"(f({"s": "a", "n": 2}))"},
    {{kHermes}, R"(<tool_call>{"name": "f", "args": {"s": "a"}}</tool_call>)", R"(f({"s": "a"}))"},
    {{kHermes}, "Use <tool_call> and </tool_call>.", "C:Use <tool_call> and </tool_call>."},
    {{kHermes}, R"(<tool_call>{"na)", R"(C:<tool_call>{"na)"},
    {{kHermes, R"({"tool_choice": "none"})"},
     R"(<tool_call>{"name": "g"})",
     R"(C:<tool_call>{"name": "g"})"},

    {{kXml}, xml(parameter("s", "02134") + parameter("n", "30")), R"(f({"s": "02134", "n": 30}))"},
    {{kXml}, xml(parameter("n", "soon") + parameter("s", "30")), R"(f({"n": "soon", "s": "30"}))"},
    {{kXml},
     xml(parameter("b", "True") + parameter("m", "None") + parameter("u", "1") +
         parameter("a", "[\"x\"]") + parameter("other", "{}")),
     R"(f({"b": true, "m": null, "u": "1", "a": ["x"], "other": {}}))"},
    {{kXml},
     "Ok\n\n" + xml(parameter("s", "\n  \"é\"\n")) + "\n" + xml(""),
     R"(C:Ok|f({"s": "\n  \"é\"\n"})|f({}))"},
    {{kXml},
     "<function=f>\n<parameter=s>\na\n<parameter=n>1\n</function>\n</tool_call>",
     R"(f({"s": "a", "n": 1}))"},
    {{kXml}, xml(parameter("s", "")), R"(f({"s": ""}))"},
    {{kXml}, xml(parameter("m", "\"7\"")), R"(f({"m": "\"7\""}))"},
    {{kXml},
     xml(parameter("s", "<job>\n  <parameter>fast</parameter>\n</job>")),
     R"(f({"s": "<job>\n  <parameter>fast</parameter>\n</job>"}))"},
    {{kXml},
     xml("<parameter=s>\na\n</parameter/>\n<parameter=m>b</parameter/>\n"),
     R"(f({"s": "a", "m": "b"}))"},
    {{kXml},
     "<function=f><parameter=s>a</parameter><parameter=n>1</parameter></function>",
     R"(f({"s": "a", "n": 1}))"},
    {{kXml}, xml("<parameter=m>\na\n" + parameter("s", "b")), R"(f({"m": "a", "s": "b"}))"},
    {{kXml},
     xml(parameter("s", xml(parameter("s", "x") + parameter("n", "1"))) + parameter("n", "2")) +
         "\nDone.",
     "f({\"s\": " + dump_json(xml(parameter("s", "x") + parameter("n", "1"))) +
         ", \"n\": 2})|C:Done."},
    {{kXml},
     xml(parameter("a", "['red', \"it's\", '\\x01']")),
     R"(f({"a": ["red", "it's", "\u0001"]}))"},
    {{kXml}, xml(parameter("a", "['red'")), R"(f({"a": "['red'"}))"},
    {{kXml, kOpenSchema},
     xml(parameter("s", "a") + parameter("x", "1")),
     R"(f({"s": "a", "x": 1}))"},
    {{kXml, kOneOf}, xml(parameter("s", "40213")), R"(f({"s": "40213"}))"},
    {{kXml, kOneOf},
     xml(parameter("v", "40213") + parameter("kind", "zip")),
     R"(f({"v": "40213", "kind": "zip"}))"},
    {{kXml, kOneOf},
     xml(parameter("kind", "count") + parameter("v", "40213")),
     R"(f({"kind": "count", "v": 40213}))"},
    {{kXml},
     "<tool_call>\n<function=f>\n<parameter=s>\na\n</function>",
     R"(f({"s": "a\n</function>))",
     true},
    {{kXml}, xml(parameter("s", "a")), R"(f({"s": "a"}))", true},
    {{kXml},
     "Write <function=name> to begin, then list the values.",
     "C:Write <function=name> to begin, then list the values."},
    {{kXml}, "Write <function=f> or <function=f>", "C:Write <function=f> or <function=f>"},

    {{kXml, "{}", "<think>\n"}, "a\n" + xml(parameter("s", "x")), R"(R:a|f({"s": "x"}))"},
    {{kXml, "{}", "<think>\n"},
     "a\n" + xml(parameter("s", "</think>")),
     R"(R:a|f({"s": "</think>"}))"},
    {{kXml, "{}", "<think>\n"}, xml("") + " or not</think>b", "R:" + xml("") + " or not|C:b"},
    {{kXml, "{}", "<think>\n"}, xml("") + " or n", "R:" + xml("") + " or n", true},
    {{kXml, "{}", "<think>\n"},
     "<function=f><parameter=s>no</think>" + xml(""),
     "R:<function=f><parameter=s>no|f({})"},
    {{kHermes}, "<think>a" + hermes("{}"), "R:a|f({})"},
    {{kMistral}, "[THINK]a[TOOL_CALLS]g[ARGS]{}", "R:a|g({})"},
    {{kGemma}, "<|channel>thought\na" + gemma("{}"), "R:a|f({})"},
    {continuing("<think>\nFirst,"), " add.</think>3", "R: add.|C:3"},
    {continuing("First,", "<think>\n"), " add.</think>3", "R: add.|C:3"},
    {continuing("<think>a</think>So"), " far", "C: far"},
    {continuing("So", "user: <think> assistant: "), " far", "C: far"},

    {{kLlama},
     R"( {"name": "f", "parameters": {"n": 1}}; {"name": "g", "parameters": {}})",
     R"(f({"n": 1})|g({}))"},
    {{kLlama},
     R"(<|python_tag|>{"type": "function", "name": "f", "parameters": {"n": 1}})",
     R"(f({"n": 1}))"},
    {{kLlama},
     R"({"name": "f", "parameters": {"s": "a"}} It sets "s": the text.)",
     R"(f({"s": "a"})|C:It sets "s": the text.)"},
    {{kLlama}, R"({"name": "f", "parameters": {"s": "a"} b"}})", R"(f({"s": "a\"} b"}))"},
    {{kLlama}, R"({"name": "Bob", "age": 3})", R"(C:{"name": "Bob", "age": 3})"},
    {{kLlama}, R"({"name": "f", "age": 3})", R"(C:{"name": "f", "age": 3})"},
    {{kLlama}, R"(Say {"name": "g"})", R"(C:Say {"name": "g"})"},
    {{kLlama}, "<|python_tag|>print(1)", "C:print(1)"},

    {{kMistralList},
     R"([TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "abcdefghi"}, {"name": "g", "arguments": {}}])",
     R"(f({"n": 1})|g({}))"},
    {{kMistral},
     R"([THINK]a[/THINK]b[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{})",
     R"(R:a|C:b|f({"n": 1})|g({}))"},
    {{kMistral}, R"([TOOL_CALLS]f[ARGS]{"s": "a"}So "s": a)", R"(f({"s": "a"})|C:So "s": a)"},
    {{kMistral}, R"-([TOOL_CALLS]f[ARGS]{"s": "put("}")"})-", R"-(f({"s": "put(\"}\")"}))-"},
    {{kMistral}, "[TOOL_CALLS]no call[ARGS]", "C:no call"},
    {{kMistral},
     R"([TOOL_CALLS]g[ARGS][TOOL_CALLS]f[ARGS]{'s': "\w"})",
     R"(g({})|f({"s": "\\w"}))"},

    {{kGemma},
     "<|channel>thought\na\n<channel|><|tool_call>call:f{s:<|\"|>é\"},\n<|\"|>,o:{a:[1,-2.5e3,[],"
     "true],"
     "<|\"|>k y<|\"|>:None},w: bare ,q:\"a,b\"}<tool_call|><|tool_call>call:g{}<tool_call|>",
     R"(R:a|f({"s": "é\"},\n", "o": {"a": [1, -2.5e3, [], true], "k y": null}, "w": "bare", "q": "a,b"})|g({}))"},
    {{kGemma}, "<|tool_call>call:f{a:[{b:<tool_call|>", R"(f({"a": [{"b": null}]}))"},
    {{kGemma}, gemma("{s:old notesQ,n:3}"), R"(f({"s": "old notes", "n": 3}))"},
    {{kGemma}, gemma("{s:Qold notes,n:3,m:QxQ}"), R"(f({"s": "old notes", "n": 3, "m": "x"}))"},
    {{kGemma},
     gemma("{s:1, 2 and 3Q,m:40213,n:4}"),
     R"(f({"s": "1, 2 and 3", "m": "40213", "n": 4}))"},
    {{kGemma}, gemma("{s:[x, y] doneQ,n:1}"), R"(f({"s": "[x, y] done", "n": 1}))"},
    {{kGemma}, gemma(R"({s:{"a": 1, "x": 2}Q})"), R"(f({"s": "{\"a\": 1, \"x\": 2}"}))"},
    {{kGemma}, gemma("{s:'a QbQ c'}"), R"(f({"s": "a <|\"|>b<|\"|> c"}))"},
    {{kGemma}, gemma("{s:'tis fineQ,m:QxQ}"), R"(f({"s": "'tis fine", "m": "x"}))"},
    {{kGemma}, gemma("{s:'a',m:old notesQ}"), R"(f({"s": "a", "m": "old notes"}))"},
    {{kGemma}, gemma("{s:[QaQ],a:['b',cQ]}"), R"(f({"s": ["a"], "a": ["b", "c"]}))"},
    {{kGemma}, gemma("{a:['red','big']}"), R"(f({"a": ["red", "big"]}))"},
    {{kGemma}, gemma("{s=\"all done\"}"), R"(f({"s": "all done"}))"},
    {{kGemma}, gemma("{s:Qsay(QhiQ)Q}"), R"-(f({"s": "say(\"hi\")"}))-"},
    {{kGemma},
     gemma("{a:[Qf(QaQ,QbQ)Q,QcQ],s:Q{QaQ:QbQ,QnQ:Q}Q}Q}"),
     R"-(f({"a": ["f(\"a\",\"b\")", "c"], "s": "{\"a\":\"b\",\"n\":\"}\"}"}))-"},
    {{kGemma},
     gemma("{s:Q5Q tallQ,n:1}") + gemma("{s:Qopen}"),
     R"(f({"s": "5\" tall", "n": 1})|f({"s": "open"}))"},
    {{kGemma, "{}", "<channel|>"}, "<|channel>thought\n<channel|>a<channel|>b", "C:ab"},

    {{kHarmony},
     "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b",
     "R:a|C:b"},
    {{kHarmony},
     "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary "
     "to=functions.f <|constrain|>json<|message|>{\"n\": 1}<|call|>",
     R"(C:Wait.|f({"n": 1}))"},
    {{kHarmony}, " to=functions.f<|channel|>commentary json<|message|>{}", "f({})"},
    {{kHarmony}, "<|channel|>?\?<|end|><|start|>assistant<|channel|>final<|message|>b", "C:b"},
    {{kHarmony}, "<|channel|>analysis<|message|>a<|end|><|channel|>final<|message|>b", "R:a|C:b"},
    {{kHarmony}, "<|channel|>analysis<|message|>a<|channel|>final<|message|>b", "R:a|C:b"},
    {{kHarmony}, "<|channel|>analysis to=python<|message|>1<|end|><|start|>assistant", "R:1"},
    {{kHarmony}, "No header.", "C:No header."},
    {{kHarmony, "{}", "<|start|>assistant<|channel|>final<|message|>So"}, " far", "C: far"},
};

TEST(ReplyParser, GivesTheSameEventsWholeAndInPieces) {
  for (const Case& test : kCases) {
    const ReplyPlan plan = test.asked.plan();
    for (const size_t piece_bytes : {SIZE_MAX, size_t{1}, size_t{2}, size_t{7}}) {
      EXPECT_EQ(parse(plan, test.reply, piece_bytes, test.cut_off), test.events) << piece_bytes;
    }
  }
}

TEST(ReplyParser, DoesSoForGarbledRepliesToo) {
  std::mt19937 random(1);
  const auto cut = [&](const std::string& text) {
    size_t position = random() % (text.size() + 1);
    while ((text[position] & 0xc0) == 0x80) ++position;
    return position;
  };
  for (const Case& test : kCases) {
    const ReplyPlan plan = test.asked.plan();
    for (int round = 0; round < 40; ++round) {
      const std::string& other =
          round % 4 ? test.reply : kCases[random() % std::size(kCases)].reply;
      std::string reply = test.reply.substr(0, cut(test.reply));
      reply += other.substr(cut(other));
      const bool cut_off = round % 5 == 0;
      ASSERT_EQ(parse(plan, reply, 1 + round % 3, cut_off), parse(plan, reply, SIZE_MAX, cut_off))
          << reply;
    }
  }
}

TEST(ReplyParser, HoldsBackOnlyWhatMayBeMarkup) {
  using Kind = ReplyEvent::Kind;
  using Events = std::vector<ReplyEvent>;
  const auto parser = Asked{kXml}.plan().make_parser();
  EXPECT_EQ(parser->push("<think>a </th"), (Events{{Kind::Reasoning, "a"}}));
  EXPECT_EQ(parser->push("ink>b\n<tool"), (Events{{Kind::Content, "b"}}));
  EXPECT_EQ(parser->push("_call>\n<function=f>\n<parameter=s>\nlong"),
            (Events{{Kind::ToolCall, "f"}, {Kind::Arguments, R"({"s": "long)"}}));
  EXPECT_EQ(parser->push("</parameter> b\n</parameter>\n"),
            (Events{{Kind::Arguments, "</parameter> b"}}));
  EXPECT_EQ(parser->push("<parameter=m>\nlonger"),
            (Events{{Kind::Arguments, R"(", "m": "longer)"}}));
  EXPECT_EQ(Asked({kPlain, kNoTools}).plan().make_parser()->push("a\n"),
            (Events{{Kind::Content, "a\n"}}));
}

TEST(ReplyParser, LeavesReasoningAtOnceWhenMadeTo) {
  for (const std::string& text :
       {std::string("a"), std::string("<tool_call>{\"name\": \""), hermes("{}") + " or"}) {
    const auto parser = Asked{kHermes, "{}", "<think>"}.plan().make_parser();
    parser->push(text);
    EXPECT_TRUE(parser->in_reasoning()) << text;
    parser->push(parser->end_of_reasoning());
    EXPECT_FALSE(parser->in_reasoning()) << text;
  }
}

TEST(ReplyFormat, IsRecognizedFromTheTemplate) {
  const std::pair<const char*, const char*> cases[] = {
      {kPlain, "plain"},     {kHermes, "hermes"},   {kXml, "qwen-xml"},
      {kLlama, "llama"},     {kMistral, "mistral"}, {kMistralList, "mistral-list"},
      {"[INST]", "mistral"}, {kGemma, "gemma"},     {kHarmony, "harmony"}};
  for (const auto& [source, name] : cases)
    EXPECT_EQ(ReplyFormat(source, test_tokenizer()).name(), name);

  const ReplyFormat gemma(kGemma, test_tokenizer());
  for (const char* markup : {"<|channel>", "<channel|>", "<|\"|>", "<|tool_call>"}) {
    EXPECT_TRUE(gemma.is_markup(*test_tokenizer().find(markup))) << markup;
  }
  EXPECT_FALSE(gemma.is_markup(*test_tokenizer().find("<|start|>")));
}

TEST(ReplyFormat, RefusesToolsIfItCannotReadTheTemplatesCalls) {
  const auto format_of = [](const std::string& call) {
    const std::string source =
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls %}"
        "{% set f = c.function %}" +
        call + "{% endfor %}{% endfor %}";
    const ChatTemplate chat = ChatTemplate::from_source(source, "test", test_tokenizer());
    return ReplyFormat(source, test_tokenizer(), chat.sample_call());
  };
  EXPECT_TRUE(format_of("<tool_call>{{ f | tojson }}</tool_call>").reads_calls());
  EXPECT_TRUE(format_of("").reads_calls());  // lanner then writes them
  for (const char* call : {"<invoke>{{ f | tojson }}</invoke>",
                           "<tool_call>{{ f.name }}({{ f.arguments | tojson }})</tool_call>"}) {
    const ReplyFormat format = format_of(call);
    EXPECT_FALSE(format.reads_calls()) << call;
    EXPECT_THROW(format.plan(parse_json(R"({"tools": [{"function": {"name": "f"}}]})", "test"), ""),
                 InvalidRequest);
    EXPECT_NO_THROW(format.plan(Json::object(), ""));
  }
}

TEST(ReplyFormat, RefusesBadToolSettings) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"tool_choice": "always"})", "tool_choice must be auto"},
      {R"({"tool_choice": {"function": {"name": "h"}}})", "'h', which is not among the tools"},
      {R"({"tool_choice": "required", "tools": []})", "there are none"},
      {R"({"parallel_tool_calls": 1})", "parallel_tool_calls must be true or false"},
      {R"({"tools": [{"function": {"name": "a b"}}]})", "tools[0].function.name must be"},
  };
  for (const auto& [fields, expected] : cases) {
    try {
      Asked{kXml, fields}.plan();
      ADD_FAILURE() << fields;
    } catch (const InvalidRequest& error) {
      EXPECT_NE(std::string(error.what()).find(expected), std::string::npos) << error.what();
    }
  }
}

}  // namespace
}  // namespace lanner
