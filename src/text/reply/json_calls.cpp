// Calls written as JSON objects, and Mistral's newer form, in which only the arguments are:
//
//   Hermes    <tool_call>\n{"name": "f", "arguments": {...}}\n</tool_call>
//   Llama 3   {"name": "f", "parameters": {...}}, perhaps after <|python_tag|>
//   Granite 3 <|tool_call|>[{"name": "f", "arguments": {...}}, ...]
//   Phi-4     the same, and then <|/tool_call|>
//   Nemotron  that list between <TOOLCALL> and </TOOLCALL>
//   Mistral   [TOOL_CALLS][{"name": "f", "arguments": {...}}, ...]
//             [TOOL_CALLS]f[ARGS]{...}, in some versions with [CALL_ID]id after the name

#include "base/error.h"
#include "text/reply/json_text.h"
#include "text/reply/loose_json.h"
#include "text/reply/reply_syntax.h"

namespace lanner {
namespace {

using enum CallReader::Progress;
using Notation = LooseJsonReader::Notation;

// In any of these formats, the markup that shows a call to be over.
const Markups kJsonCallEnds = {"</tool_call>",  "<tool_call>",    "<|python_tag|>", "[TOOL_CALLS]",
                               "<|tool_call|>", "<|/tool_call|>", "</TOOLCALL>"};

enum class ObjectState : uint8_t { Start, BeforeKey, Key, BeforeValue, Value, Arguments, End };

// One object, whose keys may come in any order. The arguments stream if the name came first.
class ObjectReader final : public SteppingReader<ObjectState> {
 public:
  // An object with no markup before it may as well be an answer. It is a call only if it has a
  // call's keys and names a tool of the offer.
  ObjectReader(const ToolOffer& offer, bool is_bare) : offer_(offer), is_bare_(is_bare) {}

  Progress step(ReplyInput& in, ReplyOutput& out) override {
    switch (state_) {
      case State::Start:
        if (!in.skip()) return Waiting;
        return in.accept("{") == Seen::Yes ? enter(State::BeforeKey) : Done;
      case State::BeforeKey: return before_key(in, out);
      case State::Key:
        if (!in.read_until_any(":=,{}<\n", text_)) return Waiting;
        key_ = trim(text_, " \t\r\"'");
        if (in.rest()[0] != ':' && in.rest()[0] != '=') return Done;
        in.take(1);
        return enter(State::BeforeValue);
      case State::BeforeValue: return in.skip() ? begin_value(in, out) : Waiting;
      case State::Value: return value_->read(in, text_) ? keep_value() : Waiting;
      case State::Arguments:
        return stream_arguments(*value_, in, out) ? enter(State::BeforeKey) : Waiting;
      case State::End: break;
    }
    // The second of two closing braces, or one too many.
    return in.skip("} \t\r\n") ? Done : Waiting;
  }

 private:
  bool at_arguments() const { return key_ == "arguments" || key_ == "parameters"; }

  Progress before_key(ReplyInput& in, ReplyOutput& out) {
    // Qwen2.5's template shows the object in doubled braces, and its models copy that.
    const bool more = in.skip(key_.empty() ? "{ \t\r\n" : ", \t\r\n");
    const Seen over = more                          ? in.sees_any(kJsonCallEnds)
                      : in.ended() && !in.cut_off() ? Seen::Yes
                                                    : Seen::NotYet;
    if (over == Seen::NotYet) return Waiting;
    if (over == Seen::No && in.rest()[0] != '}') {
      // After the arguments, anything but a key is text that follows a missing brace.
      const bool quoted = in.rest()[0] == '"' || in.rest()[0] == '\'';
      return quoted || !begun_ ? enter(State::Key) : Done;
    }
    if (begin_call(out)) {
      out.arguments(arguments_.empty() ? stray_arguments() : arguments_);
      out.end_call();
    }
    return begun_ ? enter(State::End) : Done;
  }

  // With no key for them, the arguments stand beside the name, or in one object under another key.
  std::string stray_arguments() const {
    const ValueSchema schema = offer_.schema_of(name_);
    std::string members;
    for (const auto& [key, json] : other_members_) {
      if (schema.key(key) == ValueSchema::Key::Declared) {
        members += str("{}{}: {}", members.empty() ? "" : ", ", json_quoted(key), json);
      } else if (json.starts_with('{') && (key == "args" || key == "input" || key == "params")) {
        return json;
      }
    }
    return '{' + members + '}';
  }

  bool begin_call(ReplyOutput& out) {
    if (begun_ || name_.empty()) return false;
    out.begin_call(name_);
    return begun_ = true;
  }

  Progress begin_value(ReplyInput& in, ReplyOutput& out) {
    if (at_arguments() && in.rest()[0] == '{' && begin_call(out)) {
      value_.emplace(Notation::Json, kJsonCallEnds, offer_.schema_of(name_), /*is_member=*/true);
      return enter(State::Arguments);
    }
    if (is_bare_ && !begun_ && !at_arguments() && key_ != "name" && key_ != "type") return Done;
    value_.emplace(Notation::Json, kJsonCallEnds, ValueSchema(), /*is_member=*/true);
    return enter(State::Value);
  }

  Progress keep_value() {
    if (key_ == "name" && !begun_) {
      name_ = json_unquoted(text_).value_or("");
      if (name_.find_first_of(kNameEnds) != name_.npos) return Done;
      if (is_bare_ && !offer_.tools.contains(name_)) return Done;
    } else if (at_arguments()) {
      // Some models quote the arguments, as the API does.
      ReplyInput object(json_unquoted(text_).value_or(text_));
      arguments_.clear();
      if (object.skip() && object.rest()[0] == '{') {
        LooseJsonReader(Notation::Json, {}).read(object, arguments_);
      }
    } else {
      other_members_.emplace_back(key_, text_);
    }
    return enter(State::BeforeKey);
  }

  const ToolOffer& offer_;
  bool is_bare_, begun_ = false;
  std::optional<LooseJsonReader> value_;
  std::string key_, name_, arguments_;
  std::vector<std::pair<std::string, std::string>> other_members_;  // their values as JSON
};

enum class JsonCallsState : uint8_t {
  Start,
  BeforeObject,
  Object,
  Name,
  AfterName,
  Id,
  BeforeArguments,
  Arguments
};

// What follows an opener: an object, a list of objects or, in Mistral's format, a name.
class JsonCallsReader final : public SteppingReader<JsonCallsState> {
 public:
  JsonCallsReader(const ToolOffer& offer, bool takes_names)
      : offer_(offer), takes_names_(takes_names) {}

  Progress step(ReplyInput& in, ReplyOutput& out) override {
    switch (state_) {
      case State::Start:
        if (!in.skip()) return Waiting;
        in_list_ = in.accept("[") == Seen::Yes;
        if (in_list_ || in.rest()[0] == '{') return enter(State::BeforeObject);
        return takes_names_ ? enter(State::Name) : Done;
      case State::BeforeObject:
        if (!in.skip(in_list_ ? ", \t\r\n" : kSpaces)) return Waiting;
        if ((in_list_ && in.accept("]") == Seen::Yes) || in.rest()[0] != '{') return Done;
        object_.emplace(offer_, /*is_bare=*/false);
        return enter(State::Object);
      case State::Object: {
        const Progress progress = object_->step(in, out);
        return progress == Done && in_list_ ? enter(State::BeforeObject) : progress;
      }
      case State::Name:
        if (!in.read_until_any(kNameEnds, name_)) return Waiting;
        return name_.empty() ? Done : enter(State::AfterName);
      case State::AfterName: return after_name(in, out);
      case State::Id: return in.read_until_any("[{", text_) ? enter(State::AfterName) : Waiting;
      case State::BeforeArguments:
        if (!in.skip()) return Waiting;
        if (in.rest()[0] == '{') return enter(State::Arguments);
        out.end_call();
        return Done;
      case State::Arguments: break;
    }
    return stream_arguments(*arguments_, in, out) ? Done : Waiting;
  }

 private:
  Progress after_name(ReplyInput& in, ReplyOutput& out) {
    if (!in.skip()) return Waiting;
    const Seen next = in.sees_any({"[CALL_ID]", "[ARGS]", "{"});
    if (next != Seen::Yes) return next == Seen::No ? Done : Waiting;
    if (in.accept("[CALL_ID]") == Seen::Yes) return enter(State::Id);
    in.accept("[ARGS]");
    out.begin_call(name_);
    arguments_.emplace(Notation::Json, kJsonCallEnds, offer_.schema_of(name_));
    return enter(State::BeforeArguments);
  }

  const ToolOffer& offer_;
  bool takes_names_, in_list_ = false;
  std::optional<ObjectReader> object_;
  std::optional<LooseJsonReader> arguments_;
  std::string name_;
};

std::unique_ptr<CallReader> make_json_reader(const ReplySetup& setup, std::string_view opener) {
  if (opener.empty()) return std::make_unique<ObjectReader>(setup.offer, /*is_bare=*/true);
  return std::make_unique<JsonCallsReader>(setup.offer, opener == "[TOOL_CALLS]");
}

// All of a call's object but its closing brace.
Rule open_object(const ToolOffer& offer, std::string_view arguments_key) {
  return Rule::sequence({Rule::text(R"({"name": )"), any_tool(offer, [&](const Tool& tool) {
                           const std::string head =
                               str(R"({}, "{}": )", json_quoted(tool.name), arguments_key);
                           return Rule::sequence({Rule::text(head), tool.arguments_rule()});
                         })});
}

Rule hermes_rule(const ToolOffer& offer) {
  const Rule call = Rule::sequence({Rule::markup("<tool_call>\n"), open_object(offer, "arguments"),
                                    Rule::markup("}\n</tool_call>")});
  return one_or_more(offer, call, "\n");
}

Rule llama_rule(const ToolOffer& offer) {
  const Rule call = Rule::sequence({open_object(offer, "parameters"), Rule::text("}")});
  return Rule::sequence(
      {Rule::optional(Rule::markup("<|python_tag|>")), one_or_more(offer, call, "; ")});
}

Rule call_list_rule(const ToolOffer& offer, std::string open, std::string close) {
  const Rule call = Rule::sequence({open_object(offer, "arguments"), Rule::text("}")});
  return Rule::sequence({Rule::markup(std::move(open)), one_or_more(offer, call, ", "),
                         Rule::markup(std::move(close))});
}

Rule granite_rule(const ToolOffer& offer) { return call_list_rule(offer, "<|tool_call|>[", "]"); }

Rule phi_rule(const ToolOffer& offer) {
  return call_list_rule(offer, "<|tool_call|>[", "]<|/tool_call|>");
}

Rule nemotron_rule(const ToolOffer& offer) {
  return call_list_rule(offer, "<TOOLCALL>[", "]</TOOLCALL>");
}

Rule mistral_id() { return Rule::regex("[a-zA-Z0-9]{9}"); }

Rule mistral_list_rule(const ToolOffer& offer) {
  const Rule id = Rule::sequence({Rule::text(R"(, "id": ")"), mistral_id(), Rule::text("\"")});
  const Rule call =
      Rule::sequence({open_object(offer, "arguments"), Rule::optional(id), Rule::text("}")});
  return Rule::sequence({Rule::markup("[TOOL_CALLS]"), Rule::optional(Rule::text(" ")),
                         Rule::text("["), one_or_more(offer, call, ", "), Rule::text("]")});
}

template <bool with_id>
Rule mistral_named_rule(const ToolOffer& offer) {
  Rule middle = Rule::markup("[ARGS]");
  if (with_id) {
    const Rule id = Rule::sequence({Rule::markup("[CALL_ID]"), mistral_id()});
    middle = Rule::sequence({Rule::optional(id), middle});
  }
  const Rule named = any_tool(offer, [&](const Tool& tool) {
    return Rule::sequence({Rule::text(tool.name), middle, tool.arguments_rule()});
  });
  return one_or_more(offer, Rule::sequence({Rule::markup("[TOOL_CALLS]"), named}), "");
}

CallSyntax mistral_syntax(Rule (*rule)(const ToolOffer&)) {
  return {.openers = {"[TOOL_CALLS]"},
          .inner_markups = {"[ARGS]", "[CALL_ID]"},
          .make_reader = make_json_reader,
          .rule = rule};
}

}  // namespace

const CallSyntax kHermesCalls{.openers = {"<tool_call>"},
                              .closers = {"</tool_call>"},
                              .takes_more_objects = true,
                              .make_reader = make_json_reader,
                              .rule = hermes_rule};
const CallSyntax kLlamaCalls{.openers = {"<|python_tag|>"},
                             .bare_json = true,
                             .make_reader = make_json_reader,
                             .rule = llama_rule};
// Granite 3.1 often writes the second opener.
const CallSyntax kGraniteCalls{.openers = {"<|tool_call|>", "<tool_call>"},
                               .closers = {"</tool_call>"},
                               .make_reader = make_json_reader,
                               .rule = granite_rule};
const CallSyntax kPhiCalls{.openers = {"<|tool_call|>"},
                           .closers = {"<|/tool_call|>"},
                           .make_reader = make_json_reader,
                           .rule = phi_rule};
const CallSyntax kNemotronCalls{.openers = {"<TOOLCALL>"},
                                .closers = {"</TOOLCALL>"},
                                .make_reader = make_json_reader,
                                .rule = nemotron_rule};
const CallSyntax kMistralListCalls = mistral_syntax(mistral_list_rule);
const CallSyntax kMistralNamedCalls = mistral_syntax(mistral_named_rule<false>);
const CallSyntax kMistralIdentifiedCalls = mistral_syntax(mistral_named_rule<true>);

}  // namespace lanner
