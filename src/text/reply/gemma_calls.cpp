// Gemma 4's calls, which become JSON as they stream. Keys are bare and strings are not escaped:
//
//   <|tool_call>call:f{city:<|"|>Paris<|"|>,days:[1,2]}<tool_call|>

#include <utility>

#include "text/reply/dialect.h"
#include "text/reply/json_text.h"

namespace lanner {
namespace {

using enum CallReader::Progress;
using Seen = ReplyInput::Seen;

constexpr std::string_view kQuote = "<|\"|>", kCloser = "<tool_call|>";

enum class GemmaState : uint8_t { Start, Name, Between, String, JsonString, Word };

class GemmaReader final : public SteppingReader<GemmaState> {
 public:
  Progress step(ReplyInput& in, ReplyOutput& out) override {
    switch (state_) {
      case State::Start:
        return !in.skip() || in.accept("call:") == Seen::NotYet ? Waiting : enter(State::Name);
      case State::Name:
        if (!in.read_until_any(kNameEnds, text_)) return Waiting;
        if (text_.empty() || in.rest()[0] != '{') return Done;
        out.begin_call(text_);
        return enter(State::Between);
      case State::Between: return in.skip(",: \t\r\n") ? begin_item(in, out) : Waiting;
      case State::String: {
        const bool closed = in.read_until({kQuote}, text_).has_value();
        out.arguments(json_escaped(std::exchange(text_, "")));
        return closed ? end_item("\"", out) : Waiting;
      }
      case State::JsonString:
        if (!scanner_.read(in, text_)) return Waiting;
        return end_item(json_from_bare(text_, kJsonString), out);
      case State::Word: break;
    }
    if (!in.read_until_any(at_key_ ? ":,}<" : ",}]<", text_)) return Waiting;
    return end_item(json_from_bare(trim(text_), at_key_ ? 0U : kAnyJsonType), out);
  }

 private:
  Progress begin_item(ReplyInput& in, ReplyOutput& out) {
    const char c = in.rest()[0];
    const Seen closer = in.accept(kCloser),
               quote = closer == Seen::No ? in.accept(kQuote) : Seen::No;
    if (closer == Seen::NotYet || quote == Seen::NotYet) return Waiting;
    if (closer == Seen::Yes) {
      while (!closers_.empty()) close(out);
      return Done;
    }
    if (c == '}' || c == ']') {
      in.take(1);
      close(out);
      return closers_.empty() ? Done : Advanced;
    }
    out.arguments(std::exchange(separator_, ""));
    if (quote == Seen::Yes) {
      out.arguments("\"");
      return enter(State::String);
    }
    if (!at_key_ && (c == '{' || c == '[')) {
      out.arguments(in.take(1));
      closers_ += c == '{' ? '}' : ']';
      at_key_ = c == '{';
      return Advanced;
    }
    enter(c == '"' ? State::JsonString : State::Word);
    if (c != '"') text_ = in.take(1);
    return Advanced;
  }

  Progress end_item(std::string_view json, ReplyOutput& out) {
    out.arguments(json);
    separator_ = at_key_ ? ": " : ", ";
    at_key_ = !at_key_ && closers_.ends_with('}');
    return enter(State::Between);
  }

  void close(ReplyOutput& out) {
    if (separator_ == ": ") out.arguments(": null");
    const std::string closer(1, closers_.back());
    closers_.pop_back();
    at_key_ = false;
    end_item(closer, out);
  }

  std::string closers_;  // of the objects and arrays that are open
  std::string_view separator_;
  bool at_key_ = false;
  JsonScanner scanner_;
};

Rule gemma_calls_rule(const ToolOffer& offer) {
  const Rule function = any_tool(offer, [](const Tool& tool) {
    return Rule::sequence({Rule::text(tool.name), tool.arguments_rule(std::string(kQuote))});
  });
  const Rule call = Rule::sequence(
      {Rule::markup("<|tool_call>call:"), function, Rule::markup(std::string(kCloser))});
  return one_or_more(offer, call, "");
}

std::unique_ptr<CallReader> make_gemma_reader(const ToolOffer&, std::string_view) {
  return std::make_unique<GemmaReader>();
}

}  // namespace

const CallSyntax kGemmaCalls{.openers = {"<|tool_call>"},
                             .closers = {kCloser},
                             .inner_markups = {kQuote},
                             .make_reader = make_gemma_reader,
                             .rule = gemma_calls_rule};

}  // namespace lanner
