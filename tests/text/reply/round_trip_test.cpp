// Random calls, whose values are full of their format's own markup, are rendered by a template and
// parsed back.
//
// Some renderings are also the rendering of other calls. The parser then takes the reading that
// ends a value first, and such values are left out here:
//
//   qwen-xml  A string has `</parameter>`, and then the tag of a parameter that the tool takes and
//             that has not yet been given; or it ends the call and begins another. But if a string
//             opens a parameter or a call, a surplus closing tag later on is taken to match that.
//   glm       A string has `</arg_value>`, and then the tags of an argument that the tool takes and
//             that has not yet been given; or it ends the call and begins another.
//   gemma     A string has the quote token. That either ends it, or stands for `"`.

#include <gtest/gtest.h>

#include <random>
#include <regex>

#include "base/json.h"
#include "text/chat/chat_template.h"
#include "text/reply/reply_formats.h"

namespace lanner {
namespace {

const char* const kTools = R"({"tools": [{"function": {"name": "write", "parameters": {
  "$ref": "#/$defs/arguments", "$defs": {"text": {"type": "string"}, "arguments": {
    "additionalProperties": false, "required": ["text"], "properties": {
      "text": {"$ref": "#/$defs/text"}, "path": {"allOf": [{"type": "string"}]},
      "count": {"type": "integer"}, "force": {"type": "boolean"},
      "labels": {"type": "array", "items": {"type": "string"}},
      "headers": {"type": "object", "additionalProperties": {"type": "string"}}}}}}}}]})";

const std::vector<std::string> kCommonPieces = {
    "a",    "é",    "12",    "true",   "None",    " ",        "\n",        "\t", "\"",
    "'",    "\\",   "\\d",   "{",      "}",       "[",        "]",         ",",  ":",
    "=",    "\"}",  "\",\"", "\": ",   "}}",      "<",        ">",         "😀", "\\u12",
    "null", "\r\n", "\x01",  ",path:", "<think>", "</think>", "\"path\": "};

struct Format {
  const char* name;
  const char* source;  // renders the variable `calls`
  std::vector<std::string> markups;
  unsigned seeds = 200;
};

const std::vector<std::string> kGlmMarkups = {"<arg_key>",
                                              "</arg_key>",
                                              "<arg_value>",
                                              "</arg_value>",
                                              "<tool_call>write",
                                              "</tool_call>",
                                              "</arg_value></tool_call>",
                                              "<arg_key>text</arg_key><arg_value>",
                                              "<arg_key>path</arg_key>\n<arg_value>",
                                              "</arg_value><arg_key>other</arg_key><arg_value>"};

const Format kFormats[] = {
    {"hermes",
     R"({% for c in calls %}{{ '<tool_call>\n{"name": "write", "arguments": ' }})"
     R"({{- c | tojson }}{{ '}\n</tool_call>\n' }}{% endfor %})",
     {"<tool_call>", "</tool_call>", "}}\n</tool_call>", "{\"name\": \"write\""}},
    {"qwen-xml",
     R"({% for c in calls %}{{ '<tool_call>\n<function=write>\n' }}{% for k, v in c | items %})"
     R"({{ '<parameter=' + k + '>\n' }}{{ v | tojson if v is iterable and v is not string else v }})"
     R"({{ '\n</parameter>\n' }}{% endfor %}{{ '</function>\n</tool_call>\n' }}{% endfor %})",
     {"</parameter>", "\n</parameter>\n", "</parameter/>", "<parameter>", "<parameter=text>\n",
      "<parameter=path>\n", "\n<parameter=count>\n", "<parameter=other>", "</function>",
      "\n</function>\n", "<function=write>\n", "<tool_call>\n", "</tool_call>",
      "\n</parameter>\n</function>\n</tool_call>"},
     1500},
    {"llama",
     R"({# <|start_header_id|> #}{% for c in calls %}{"name": "write", "parameters": )"
     R"({{ c | tojson }}{{ '}' if loop.last else '}; ' }}{% endfor %})",
     {"<|python_tag|>", "}}; ", "{\"name\": \"write\""}},
    {"mistral-list",
     R"([TOOL_CALLS][{% for c in calls %}{"name": "write", "arguments": {{ c | tojson }})"
     R"(, "id": "abcdefghi"}{{ ']' if loop.last else ', ' }}{% endfor %})",
     {"[TOOL_CALLS]", "}}]", "}}][TOOL_CALLS]["}},
    {"mistral",
     "{% for c in calls %}[TOOL_CALLS]write[ARGS]{{ c | tojson }}{% endfor %}",
     {"[TOOL_CALLS]", "}[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"}},
    {"gemma",
     R"({% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>)"
     R"({% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }})"
     R"({{ '}' if loop.last else ',' }}{% endfor %})"
     R"({% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ ']' if loop.last else ',' }})"
     R"({% endfor %}{% else %}{{ v | tojson }}{% endif %}{% endmacro %})"
     R"({% for c in calls %}<|tool_call>call:write{{ show(c) }}<tool_call|>{% endfor %})",
     {"<|tool_call>", "<tool_call|>", "}<tool_call|>", "call:write{", ",count:3",
      ",text:", "<|channel>", "<channel|>", "<|", "|>"},
     1500},
    {"glm",
     R"({% for c in calls %}<tool_call>write{% for k, v in c | items %}<arg_key>{{ k }}</arg_key>)"
     R"(<arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}</tool_call>)"
     R"({% endfor %})",
     kGlmMarkups, 700},
    {"glm",
     R"({% for c in calls %}{{ '\n<tool_call>write\n' }}{% for k, v in c | items %})"
     R"({{ '<arg_key>' + k + '</arg_key>\n<arg_value>' }}{{ v if v is string else v | tojson }})"
     R"({{ '</arg_value>\n' }}{% endfor %}</tool_call>{% endfor %})",
     kGlmMarkups, 700},
    {"deepseek",
     "<｜tool▁calls▁begin｜>{% for c in calls %}<｜tool▁call▁begin｜>write<｜tool▁sep｜>"
     "{{ c | tojson }}<｜tool▁call▁end｜>{% endfor %}<｜tool▁calls▁end｜>",
     {"<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "}<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"}},
    {"deepseek-fenced",
     "<｜tool▁calls▁begin｜>{% for c in calls %}<｜tool▁call▁begin｜>function<｜tool▁sep｜>write\n"
     "```json\n{{ c | tojson }}\n```<｜tool▁call▁end｜>\n{% endfor %}<｜tool▁calls▁end｜>",
     {"```", "```json\n", "}\n```<｜tool▁call▁end｜>", "<｜tool▁call▁begin｜>function"}},
    {"kimi",
     "<|tool_calls_section_begin|>{% for c in calls %}<|tool_call_begin|>functions.write:"
     "{{ loop.index0 }}<|tool_call_argument_begin|>{{ c | tojson }}<|tool_call_end|>{% endfor %}"
     "<|tool_calls_section_end|>",
     {"<|tool_call_begin|>functions.write:1", "}<|tool_call_end|>", "<|tool_calls_section_end|>"}},
    {"granite",
     R"({# <|start_of_role|> #}<|tool_call|>[{% for c in calls %}{"name": "write", "arguments": )"
     R"({{ c | tojson }}{{ '}]' if loop.last else '}, ' }}{% endfor %})",
     {"<|tool_call|>", "<tool_call>", "}}]", "}}]<|tool_call|>["}},
    {"phi",
     R"({# <|/tool|> #}<|tool_call|>[{% for c in calls %}{"name": "write", "arguments": )"
     R"({{ c | tojson }}{{ '}]' if loop.last else '}, ' }}{% endfor %}<|/tool_call|>)",
     {"<|tool_call|>", "<|/tool_call|>", "}}]<|/tool_call|>"}},
    {"nemotron",
     R"(<TOOLCALL>[{% for c in calls %}{"name": "write", "arguments": )"
     R"({{ c | tojson }}{{ '}]' if loop.last else '}, ' }}{% endfor %}</TOOLCALL>)",
     {"<TOOLCALL>[", "</TOOLCALL>", "}}]</TOOLCALL>"}},
    {"harmony",
     "{% for c in calls %}<|start|>assistant to=functions.write<|channel|>commentary "
     "json<|message|>{{ c | tojson }}<|call|>{% endfor %}",
     {"<|call|>", "}<|call|>", "<|end|>", "<|start|>", "<|channel|>final", "<|message|>"}},
};

class CallMaker {
 public:
  CallMaker(const Format& format, unsigned seed) : format_(format), random_(seed) {}

  Json arguments(bool is_last) {
    is_last_ = is_last;
    opened_parameter_ = false;
    std::vector<std::string> keys = {"text", "path", "count", "force", "labels", "headers"};
    std::ranges::shuffle(keys, random_);
    Json made = Json::object();
    for (const std::string& key : keys) {
      if (key != "text" && random_() % 2) continue;
      made[key] = nullptr;
      if (key == "count") made[key] = static_cast<int>(random_() % 200) - 100;
      if (key == "force") made[key] = random_() % 2 == 0;
      if (key == "labels") made[key] = Json::array({text(made), text(made)});
      if (key == "headers") made[key] = {{"first", text(made)}, {"second", text(made)}};
      if (key == "text" || key == "path") made[key] = text(made);
    }
    return made;
  }

 private:
  std::string text(const Json& given) {
    while (true) {
      std::string made;
      for (unsigned pieces = random_() % 7; pieces > 0; --pieces) {
        const auto& kind = random_() % 2 ? format_.markups : kCommonPieces;
        made += kind[random_() % kind.size()];
      }
      if (is_ambiguous(made, given)) continue;
      opened_parameter_ = opened_parameter_ || made.find("<parameter=") != made.npos;
      return made;
    }
  }

  bool is_ambiguous(const std::string& value, const Json& given) const {
    if (format_.name == std::string_view("gemma")) return value.find("<|\"|>") != value.npos;
    if (format_.name == std::string_view("glm")) {
      static const std::regex kNextKey(R"(</arg_value>\s*<arg_key>(text|path)</arg_key>)");
      static const std::regex kNextGlmCall(R"(</arg_value>\s*</tool_call>[^]*<tool_call>)");
      for (std::sregex_iterator it(value.begin(), value.end(), kNextKey), end; it != end; ++it) {
        if (!given.contains((*it)[1].str())) return true;
      }
      return std::regex_search(value, kNextGlmCall);
    }
    if (format_.name != std::string_view("qwen-xml")) return false;
    static const std::regex kNextParameter(R"(</parameter/?>\s*<parameter=(text|path|count)>)");
    static const std::regex kNextCall(R"(</(function|tool_call|parameter/?)>[^]*<function=)");
    for (std::sregex_iterator it(value.begin(), value.end(), kNextParameter), end; it != end;
         ++it) {
      if (opened_parameter_ || !given.contains((*it)[1].str())) return true;
    }
    static const std::regex kQuotedCall("<function=[^]*<parameter=");
    return std::regex_search(value, kNextCall) ||
           (!is_last_ && std::regex_search(value, kQuotedCall));
  }

  const Format& format_;
  std::mt19937 random_;
  bool is_last_ = true, opened_parameter_ = false;
};

TEST(ReplyRoundTrip, ValuesFullOfMarkupComeBackWhole) {
  for (const Format& format : kFormats) {
    ASSERT_EQ(ReplyFormat(format.source, test_tokenizer()).name(), format.name);
    const auto chat_template = ChatTemplate::from_source(format.source, "test", test_tokenizer());
    const ReplyPlan plan = Asked{format.source, kTools}.plan();
    for (unsigned seed = 0; seed < format.seeds; ++seed) {
      CallMaker maker(format, seed);
      Json calls = Json::array();
      if (seed % 3 == 0) calls.push_back(maker.arguments(false));
      calls.push_back(maker.arguments(true));
      Json request = parse_json(R"({"messages": [{"role": "user", "content": "Hi"}]})", "request");
      request["chat_template_kwargs"]["calls"] = calls;
      const std::string reply = chat_template.render(request).text.text;

      for (const size_t piece_bytes : {SIZE_MAX, size_t{1 + seed % 5}}) {
        // Unlike Json, this type compares objects whatever the order of their keys.
        nlohmann::json parsed = nlohmann::json::array();
        for (const auto& [kind, text] : events_of(plan, reply, piece_bytes)) {
          if (kind == ReplyEvent::Kind::ToolCall && text == "write") continue;
          const bool is_arguments = kind == ReplyEvent::Kind::Arguments;
          parsed.push_back(is_arguments ? nlohmann::json::parse(text) : nlohmann::json(text));
        }
        ASSERT_TRUE(parsed == nlohmann::json::parse(dump_json(calls))) << reply << parsed;
      }
    }
  }
}

}  // namespace
}  // namespace lanner
