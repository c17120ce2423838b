// The calls of Qwen3-Coder and Qwen3.5. Values are bare text, so the schema decides their types.
//
//   <tool_call>\n<function=f>\n<parameter=city>\nParis\n</parameter>\n</function>\n</tool_call>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "text/reply/dialect.h"
#include "text/reply/json_text.h"

namespace lanner {
namespace {

using enum CallReader::Progress;
using Seen = ReplyInput::Seen;

constexpr std::string_view kFunction = "<function=", kParameter = "<parameter=";
// The last two end a value whose closing tag the model left out.
const Markups kValueEnds = {"\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>"};

enum class XmlState : uint8_t { Start, Name, Between, Key, LineBreak, Value };

class XmlReader final : public SteppingReader<XmlState> {
 public:
  XmlReader(const ToolOffer& offer, std::string_view opener) : offer_(offer) {
    if (opener == kFunction) enter(State::Name);
  }

  Progress step(ReplyInput& in, ReplyOutput& out) override {
    switch (state_) {
      case State::Start: {
        const Seen seen = in.skip() ? in.accept(kFunction) : Seen::NotYet;
        return seen == Seen::Yes ? enter(State::Name) : seen == Seen::No ? Done : Waiting;
      }
      case State::Name: return in.read_until_any(kNameEnds, text_) ? begin_call(in, out) : Waiting;
      case State::Between: {
        const auto markup = in.read_until({kParameter, "</function>", "</tool_call>"}, text_);
        return markup || in.ended() ? follow(markup.value_or(""), out) : Waiting;
      }
      case State::Key: return in.read_until({">"}, text_) ? begin_value(out) : Waiting;
      case State::LineBreak: return in.accept("\n") == Seen::NotYet ? Waiting : enter(State::Value);
      case State::Value: break;
    }
    return read_value(in, out);
  }

 private:
  Progress begin_call(ReplyInput& in, ReplyOutput& out) {
    if (text_.empty() || in.accept(">") != Seen::Yes) return Done;
    if (const auto tool = offer_.tools.find(text_); tool != offer_.tools.end()) {
      for (const ToolParameter& parameter : tool->second.parameters) {
        types_of_.emplace(parameter.name, parameter.types);
      }
    }
    out.begin_call(text_);
    out.arguments("{");
    return enter(State::Between);
  }

  Progress follow(std::string_view markup, ReplyOutput& out) {
    if (markup.ends_with(kParameter)) return enter(State::Key);
    if (markup.ends_with("</parameter>")) return enter(State::Between);
    out.arguments("}");
    return Done;
  }

  Progress begin_value(ReplyOutput& out) {
    const std::string_view key = trim(text_);
    const auto known = types_of_.find(key);
    types_ = known == types_of_.end() ? kAnyJsonType : known->second;
    out.arguments(str("{}{}: {}", std::exchange(separator_, ", "), json_quoted(key),
                      types_ == kJsonString ? "\"" : ""));
    return enter(State::LineBreak);
  }

  // Strings stream; other values wait until they are whole, when their type shows.
  Progress read_value(ReplyInput& in, ReplyOutput& out) {
    const auto markup = in.read_until(kValueEnds, text_);
    if (types_ == kJsonString) out.arguments(json_escaped(std::exchange(text_, "")));
    if (!markup) return Waiting;
    out.arguments(types_ == kJsonString ? "\"" : json_from_bare(text_, types_));
    return follow(*markup, out);
  }

  const ToolOffer& offer_;
  std::unordered_map<std::string_view, unsigned> types_of_;
  unsigned types_ = 0;
  std::string_view separator_;
};

Rule on_own_line(const Rule& value) {
  return Rule::sequence({Rule::text("\n"), value, Rule::text("\n")});
}

Rule any_value() {
  return on_own_line(Rule::text_without({"</parameter>", "<parameter=", "</function>"}));
}

Rule value_rule(const Tool& tool, const ToolParameter& parameter) {
  if (parameter.types & kJsonString) {
    if (!parameter.restricts_strings) return any_value();
    if (!(parameter.types & (kJsonArray | kJsonObject))) {
      return Rule::json(*tool.schema, {.pointer = parameter.pointer, .string_delimiter = "\n"});
    }
  }
  return on_own_line(Rule::json(*tool.schema, {.pointer = parameter.pointer}));
}

Rule parameter_rule(const Rule& key, const Rule& value) {
  return Rule::sequence({Rule::text(std::string(kParameter)), key, Rule::text(">"), value,
                         Rule::text("</parameter>\n")});
}

Rule parameters_rule(const Tool& tool) {
  if (!tool.enforced) return Rule::repeat(parameter_rule(Rule::regex("[^<>\\n]+"), any_value()), 0);
  tool.require_plain_parameters();
  std::vector<Rule> parts;
  for (const ToolParameter& parameter : tool.parameters) {
    if (parameter.name.find('>') != std::string::npos || trim(parameter.name) != parameter.name) {
      fail<InvalidRequest>("this model's tool calls cannot spell the parameter name '{}'",
                           parameter.name.substr(0, 80));
    }
    const Rule rule = parameter_rule(Rule::text(parameter.name), value_rule(tool, parameter));
    parts.push_back(parameter.required ? rule : Rule::optional(rule));
  }
  return Rule::sequence(std::move(parts));
}

Rule xml_calls_rule(const ToolOffer& offer) {
  const Rule function = any_tool(offer, [](const Tool& tool) {
    return Rule::sequence({Rule::text(tool.name + ">\n"), parameters_rule(tool)});
  });
  const Rule call = Rule::sequence({Rule::markup("<tool_call>\n<function="), function,
                                    Rule::markup("</function>\n</tool_call>")});
  return one_or_more(offer, call, "\n");
}

std::unique_ptr<CallReader> make_xml_reader(const ToolOffer& offer, std::string_view opener) {
  return std::make_unique<XmlReader>(offer, opener);
}

}  // namespace

const CallSyntax kQwenXmlCalls{.openers = {"<tool_call>", kFunction},
                               .closers = {"</tool_call>"},
                               .make_reader = make_xml_reader,
                               .rule = xml_calls_rule};

}  // namespace lanner
