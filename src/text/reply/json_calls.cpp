// Calls written as JSON objects, and Mistral's newer form, which keeps only the arguments so:
//
//   Hermes    <tool_call>\n{"name": "f", "arguments": {...}}\n</tool_call>
//   Llama 3   {"name": "f", "parameters": {...}}, perhaps after <|python_tag|>
//   Mistral   [TOOL_CALLS][{"name": "f", "arguments": {...}}, ...]
//             [TOOL_CALLS]f[ARGS]{...}, in some versions with [CALL_ID]id after the name

#include <utility>

#include "base/error.h"
#include "text/reply/dialect.h"
#include "text/reply/json_text.h"

namespace lanner {
namespace {

using enum CallReader::Progress;
using Seen = ReplyInput::Seen;

enum class ObjectState : uint8_t { Start, BeforeKey, Key, BeforeValue, Value, Arguments };

// One object, whose keys may come in any order. The arguments stream if the name came first.
class ObjectReader final : public SteppingReader<ObjectState> {
 public:
  // With `known`, the object may as well be an answer: it is a call only if it has a call's keys
  // and names one of these tools.
  explicit ObjectReader(const ToolOffer* known = nullptr) : known_(known) {}

  Progress step(ReplyInput& in, ReplyOutput& out) override {
    switch (state_) {
      case State::Start:
        if (!in.skip()) return Waiting;
        return in.accept("{") == Seen::Yes ? enter(State::BeforeKey) : Done;
      case State::BeforeKey:
        if (!in.skip(", \t\r\n")) return Waiting;
        key_.clear();
        if (in.rest()[0] == '"') return enter(State::Key);
        if (in.accept("}") == Seen::Yes && begin(out)) out.arguments(arguments_);
        return Done;
      case State::Key: return scanner_.read(in, key_) ? enter(State::BeforeValue) : Waiting;
      case State::BeforeValue: return in.skip(": \t\r\n") ? start_value(in, out) : Waiting;
      case State::Value: return scanner_.read(in, text_) ? keep_value() : Waiting;
      case State::Arguments: break;
    }
    return stream_.read(in, out) ? enter(State::BeforeKey) : Waiting;
  }

 private:
  bool at_arguments() const { return key_ == R"("arguments")" || key_ == R"("parameters")"; }

  bool begin(ReplyOutput& out) {
    if (begun_ || name_.empty()) return false;
    out.begin_call(name_);
    return begun_ = true;
  }

  Progress start_value(ReplyInput& in, ReplyOutput& out) {
    if (at_arguments() && in.rest()[0] == '{' && begin(out)) return enter(State::Arguments);
    if (known_ && !begun_ && !at_arguments() && key_ != R"("name")" && key_ != R"("type")")
      return Done;
    return enter(State::Value);
  }

  Progress keep_value() {
    if (key_ == R"("name")" && !begun_) {
      name_ = json_unquoted(text_).value_or("");
      if (known_ && !known_->tools.contains(name_)) return Done;
    } else if (at_arguments()) {
      // Some models quote the arguments, as the API does.
      arguments_ = trim(json_unquoted(text_).value_or(text_));
      if (!arguments_.starts_with('{')) arguments_.clear();
    }
    return enter(State::BeforeKey);
  }

  const ToolOffer* known_;
  JsonScanner scanner_;
  ArgumentsStream stream_;
  std::string key_, name_, arguments_;
  bool begun_ = false;
};

enum class MistralState : uint8_t { Start, BeforeObject, Object, Name, BeforeArguments, Arguments };

class MistralReader final : public SteppingReader<MistralState> {
 public:
  Progress step(ReplyInput& in, ReplyOutput& out) override {
    switch (state_) {
      case State::Start:
        if (!in.skip()) return Waiting;
        return enter(in.accept("[") == Seen::Yes ? State::BeforeObject : State::Name);
      case State::BeforeObject:
        if (!in.skip(", \t\r\n")) return Waiting;
        if (in.accept("]") == Seen::Yes || in.rest()[0] != '{') return Done;
        object_ = ObjectReader();
        return enter(State::Object);
      case State::Object: {
        const Progress progress = object_.step(in, out);
        return progress == Done ? enter(State::BeforeObject) : progress;
      }
      case State::Name:
        if (!in.read_until_any(kNameEnds, name_)) return Waiting;
        if (name_.empty() || (in.rest()[0] != '[' && in.rest()[0] != '{')) return Done;
        return enter(State::BeforeArguments);
      case State::BeforeArguments:
        if (!in.read_until_any("{", text_)) return Waiting;  // past the markup and the id
        out.begin_call(name_);
        return enter(State::Arguments);
      case State::Arguments: break;
    }
    return stream_.read(in, out) ? Done : Waiting;
  }

 private:
  ObjectReader object_;
  ArgumentsStream stream_;
  std::string name_;
};

std::unique_ptr<CallReader> make_object_reader(const ToolOffer& offer, std::string_view opener) {
  return std::make_unique<ObjectReader>(opener.empty() ? &offer : nullptr);
}

std::unique_ptr<CallReader> make_mistral_reader(const ToolOffer&, std::string_view) {
  return std::make_unique<MistralReader>();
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
          .make_reader = make_mistral_reader,
          .rule = rule};
}

}  // namespace

const CallSyntax kHermesCalls{.openers = {"<tool_call>"},
                              .closers = {"</tool_call>"},
                              .make_reader = make_object_reader,
                              .rule = hermes_rule};
const CallSyntax kLlamaCalls{.openers = {"<|python_tag|>"},
                             .bare_json = true,
                             .make_reader = make_object_reader,
                             .rule = llama_rule};
const CallSyntax kMistralListCalls = mistral_syntax(mistral_list_rule);
const CallSyntax kMistralNamedCalls = mistral_syntax(mistral_named_rule<false>);
const CallSyntax kMistralIdentifiedCalls = mistral_syntax(mistral_named_rule<true>);

}  // namespace lanner
