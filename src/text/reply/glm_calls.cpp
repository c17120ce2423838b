// GLM's calls. A string is bare and any other value is JSON, so the schema decides their types.
// Before version 4.7, the name and each closing tag within the call end their line.
//
//   <tool_call>f<arg_key>city</arg_key><arg_value>Paris</arg_value></tool_call>
//
// Nothing in a value is escaped, so a closing tag ends it only if the call can go on from there.

#include <utility>

#include "base/error.h"
#include "text/reply/bare_arguments.h"
#include "text/reply/reply_syntax.h"

namespace lanner {
namespace {

using enum CallReader::Progress;

constexpr std::string_view kGlmCall = "<tool_call>", kGlmCallEnd = "</tool_call>";
constexpr std::string_view kArgKey = "<arg_key>", kArgKeyEnd = "</arg_key>";
constexpr std::string_view kArgValue = "<arg_value>", kArgValueEnd = "</arg_value>";

// Follows the strings of a JSON text as it grows.
class JsonQuotes {
 public:
  bool are_open(std::string_view json) {
    for (; read_ < json.size(); ++read_) {
      if (json[read_] == '"') open_ = !open_;
      if (json[read_] == '\\') ++read_;
    }
    return open_;
  }

 private:
  size_t read_ = 0;
  bool open_ = false;
};

enum class GlmState : uint8_t { Start, Name, AfterName, Between, Key, BeforeValue, Value };

class GlmReader final : public SteppingReader<GlmState> {
 public:
  // `gap` is what the template writes after a closing tag.
  GlmReader(const ReplySetup& setup, std::string_view gap) : setup_(setup), gap_(gap) {}

  Progress step(ReplyInput& in, ReplyOutput& out) override {
    const Progress progress = advance(in, out);
    if (progress != Waiting || !in.ended() || !out.in_call()) return progress;
    if (in.cut_off()) {
      arguments_.write_waiting(out);
      return Waiting;
    }
    if (state_ == State::Value) arguments_.end_value(std::move(text_), out);
    arguments_.end_call(out);
    return Done;
  }

 private:
  Progress advance(ReplyInput& in, ReplyOutput& out) {
    switch (state_) {
      case State::Start: return in.skip() ? enter(State::Name) : Waiting;
      case State::Name:
        if (!in.read_until_any(kNameEnds, name_)) return Waiting;
        return name_.empty() ? Done : enter(State::AfterName);
      case State::AfterName: {
        in.skip();
        const Seen tag = in.sees_any({kArgKey, kGlmCallEnd});
        if (tag != Seen::Yes) return tag == Seen::No ? Done : Waiting;
        arguments_.begin_call(name_, setup_.offer.schema_of(name_), out);
        return enter(State::Between);
      }
      case State::Between:
        if (!in.read_before({kArgKey, kGlmCallEnd, kGlmCall}, text_)) return Waiting;
        if (in.accept(kArgKey) == Seen::Yes) return enter(State::Key);
        arguments_.end_call(out);
        return Done;
      case State::Key:
        if (!in.read_until({kArgKeyEnd}, text_)) return Waiting;
        arguments_.begin_value(std::string(setup_.constrained ? text_ : trim(text_)));
        quotes_ = {};
        return enter(State::BeforeValue);
      case State::BeforeValue:
        return !in.skip() || in.accept(kArgValue) == Seen::NotYet ? Waiting : enter(State::Value);
      case State::Value: break;
    }
    return read_value(in, out);
  }

  Progress read_value(ReplyInput& in, ReplyOutput& out) {
    const auto tag = in.read_before({kArgValueEnd, kGlmCallEnd}, text_);
    const Seen end = tag ? ends_value(in) : Seen::NotYet;
    if (end == Seen::No) text_ += in.take(tag->size());
    arguments_.stream_value(text_, out);
    if (end != Seen::Yes) return end == Seen::No ? Advanced : Waiting;
    arguments_.end_value(std::move(text_), out);
    return enter(State::Between);
  }

  // Whether the tag that comes next ends the value.
  Seen ends_value(ReplyInput& in) {
    // In a list or an object, a tag within a string is text, unless that string never ends.
    if ((arguments_.value_types() & kStringType) == 0 && quotes_.are_open(text_)) {
      if (setup_.constrained) return Seen::No;
      const std::optional<std::string_view> rest = in.rest_of_reply();
      if (!rest) return Seen::NotYet;
      if (rest->find('"') != rest->npos) return Seen::No;
    }
    if (setup_.constrained) {
      return in.sees_any({str("{}{}{}", kArgValueEnd, gap_, kArgKey),
                          str("{}{}{}", kArgValueEnd, gap_, kGlmCallEnd)});
    }
    const Seen out_of_text = in.can_peek_further() ? Seen::NotYet : Seen::No;
    ReplyInput ahead = in.peek();
    const bool closed = ahead.accept(kArgValueEnd) == Seen::Yes;
    if (!ahead.skip()) return ahead.ended() ? Seen::Yes : out_of_text;
    const Seen next = ahead.sees_any({kArgKey, kGlmCallEnd});
    if (next != Seen::Yes) return next == Seen::No ? Seen::No : out_of_text;
    if (ahead.accept(kArgKey) == Seen::Yes) return begins_argument(ahead, out_of_text);

    ahead.accept(kGlmCallEnd);
    const size_t tag_bytes = ahead.take_record().size();
    if (!ahead.skip()) return ahead.ended() ? Seen::Yes : out_of_text;
    if (!closed) return Seen::No;
    if (begins_call(ahead)) return Seen::Yes;
    // Prose follows the call, unless a value is closed in it that it never opened.
    const std::optional<std::string_view> rest = in.rest_of_reply();
    if (!rest) return Seen::NotYet;
    const std::string_view later = rest->substr(tag_bytes);
    const size_t surplus = later.find(kArgValueEnd), opener = later.find(kGlmCall);
    const bool is_prose =
        surplus == later.npos ||
        (opener < surplus && begins_call(ReplyInput(later.substr(opener, surplus - opener))));
    return is_prose ? Seen::Yes : Seen::No;
  }

  // `ahead` is just after a key's opening tag.
  Seen begins_argument(ReplyInput& ahead, Seen out_of_text) const {
    std::string key;
    if (!ahead.read_until_any("<", key)) return out_of_text;
    for (const std::string_view tag : {kArgKeyEnd, kArgValue}) {
      ahead.skip();
      const Seen seen = ahead.accept(tag);
      if (seen != Seen::Yes) return seen == Seen::No ? Seen::No : out_of_text;
    }
    const bool takes_it = !arguments_.is_given(trim(key)) &&
                          arguments_.schema().key(trim(key)) != ValueSchema::Key::Forbidden;
    return takes_it ? Seen::Yes : Seen::No;
  }

  static bool begins_call(ReplyInput ahead) {
    std::string name;
    return ahead.accept(kGlmCall) == Seen::Yes && ahead.skip() &&
           ahead.read_until_any(kNameEnds, name) && !name.empty() && ahead.skip() &&
           ahead.sees_any({kArgKey, kGlmCallEnd}) == Seen::Yes;
  }

  const ReplySetup& setup_;
  const std::string_view gap_;
  std::string name_;
  BareArguments arguments_;
  JsonQuotes quotes_;  // of the value that is being read
};

Rule glm_rule(const ToolOffer& offer, const std::string& gap) {
  const MemberTags tags{.before_key = std::string(kArgKey),
                        .after_key = str("{}{}{}", kArgKeyEnd, gap, kArgValue),
                        .after_value = str("{}{}", kArgValueEnd, gap),
                        .end = std::string(kGlmCallEnd)};
  const Rule function = any_tool(offer, [&](const Tool& tool) {
    return Rule::sequence({Rule::text(tool.name + gap), tool.arguments_rule({.tags = tags})});
  });
  return one_or_more(offer, Rule::sequence({Rule::markup(std::string(kGlmCall)), function}), gap);
}

template <bool in_lines>
CallSyntax glm_syntax() {
  static constexpr const char* kGap = in_lines ? "\n" : "";
  const auto make_reader = [](const ReplySetup& setup,
                              std::string_view) -> std::unique_ptr<CallReader> {
    return std::make_unique<GlmReader>(setup, kGap);
  };
  return {.openers = {kGlmCall},
          .closers = {kGlmCallEnd},
          .inner_markups = {kArgKey, kArgKeyEnd, kArgValue, kArgValueEnd},
          .make_reader = make_reader,
          .rule = [](const ToolOffer& offer) { return glm_rule(offer, kGap); }};
}

}  // namespace

const CallSyntax kGlmCalls = glm_syntax<false>();
const CallSyntax kGlmLineCalls = glm_syntax<true>();

}  // namespace lanner
