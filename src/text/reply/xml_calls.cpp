// The calls of Qwen3-Coder and Qwen3.5. Values are bare text, so the schema decides their types.
//
//   <tool_call>\n<function=f>\n<parameter=city>\nParis\n</parameter>\n</function>\n</tool_call>
//
// Nothing in a value is escaped, so a value may spell any of these tags. A tag ends the value only
// if the call can go on from there: with a parameter that the tool takes and has not yet been
// given, or with the end of the call, if no surplus end follows it.

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/reply/bare_arguments.h"
#include "text/reply/reply_syntax.h"

namespace lanner {
namespace {

using enum CallReader::Progress;

constexpr std::string_view kCall = "<tool_call>", kCallEnd = "</tool_call>";
constexpr std::string_view kFunction = "<function=", kFunctionEnd = "</function>";
// Models spoil the rest of the closing tag in many ways, such as `</parameter/>`.
constexpr std::string_view kParameter = "<parameter=", kParameterEnd = "</parameter";

const Markups kTagsInValues = {
    "\n</parameter", kParameterEnd,    "\n<parameter=", kParameter, "\n</function>",
    kFunctionEnd,    "\n</tool_call>", kCallEnd,        kFunction};

Seen seen_if(bool condition) { return condition ? Seen::Yes : Seen::No; }

// Takes the markups in turn, with any whitespace before each.
Seen accept_all(ReplyInput& in, const Markups& markups) {
  for (const std::string_view markup : markups) {
    in.skip();
    if (const Seen seen = in.accept(markup); seen != Seen::Yes) return seen;
  }
  return Seen::Yes;
}

// Whether the text ends more calls than it begins. Then an end just before it was part of a value.
bool has_surplus_end(std::string_view text, bool calls_are_wrapped) {
  size_t open_calls = 0;
  for (size_t at = 0; (at = text.find('<', at)) != text.npos; ++at) {
    const std::string_view tag = text.substr(at);
    if (!tag.starts_with(kFunction) && !tag.starts_with(kFunctionEnd)) continue;
    const std::string_view before = trim(text.substr(0, at));
    const std::string_view after = trim(tag.substr(tag.find_first_of("<>", 1) + 1));
    if (tag.starts_with(kFunction)) {
      open_calls += (!calls_are_wrapped || before.ends_with(kCall)) &&
                    (after.starts_with(kParameter) || after.starts_with(kFunctionEnd));
    } else if (after.starts_with(kCallEnd) || before.ends_with("</parameter>") ||
               before.ends_with("</parameter/>")) {
      if (open_calls-- == 0) return true;
    }
  }
  return false;
}

enum class XmlState : uint8_t { Start, Name, AfterName, Between, Key, LineBreak, Value };

class XmlReader final : public SteppingReader<XmlState> {
 public:
  XmlReader(const ReplySetup& setup, std::string_view opener)
      : setup_(setup), wrapped_(opener == kCall) {
    if (!wrapped_) enter(State::Name);
  }

  Progress step(ReplyInput& in, ReplyOutput& out) override {
    const Progress progress = advance(in, out);
    if (progress != Waiting || !in.ended() || !out.in_call()) return progress;
    if (in.cut_off()) {
      arguments_.write_waiting(out);
      return Waiting;
    }
    if (state_ == State::Value) end_value(out);
    return end_call(out);
  }

 private:
  Progress advance(ReplyInput& in, ReplyOutput& out) {
    switch (state_) {
      case State::Start: {
        const Seen seen = accept_all(in, {kFunction});
        return seen == Seen::Yes ? enter(State::Name) : seen == Seen::No ? Done : Waiting;
      }
      case State::Name:
        if (!in.read_until_any(kNameEnds, name_)) return Waiting;
        return !name_.empty() && in.accept(">") == Seen::Yes ? enter(State::AfterName) : Done;
      case State::AfterName: return begin_call(in, out);
      case State::Between: {
        const auto tag =
            in.read_before({kParameter, kFunctionEnd, kCallEnd, kCall, kFunction}, text_);
        if (!tag) return Waiting;
        if (tag == kParameter || tag == kFunctionEnd) in.take(tag->size());
        return tag == kParameter ? enter(State::Key) : end_call(out);
      }
      case State::Key: return in.read_until({">"}, text_) ? begin_value() : Waiting;
      case State::LineBreak: {
        const Seen line_break = in.accept("\n");
        own_lines_ = line_break == Seen::Yes;
        return line_break == Seen::NotYet ? Waiting : enter(State::Value);
      }
      case State::Value: break;
    }
    return read_value(in, out);
  }

  // Prose may mention `<function=name>`. It is a call only if the next tag follows, and, without
  // `<tool_call>` before it, only if it names a tool of the offer.
  Progress begin_call(ReplyInput& in, ReplyOutput& out) {
    if (!wrapped_ && !setup_.offer.tools.contains(name_)) return Done;
    const Seen tag = in.skip()    ? in.sees_any({kParameter, kFunctionEnd, kCallEnd})
                     : in.ended() ? seen_if(wrapped_)
                                  : Seen::NotYet;
    if (tag != Seen::Yes) return tag == Seen::No ? Done : Waiting;
    arguments_.begin_call(name_, setup_.offer.schema_of(name_), out);
    return enter(State::Between);
  }

  Progress end_call(ReplyOutput& out) {
    arguments_.end_call(out);
    return Done;
  }

  Progress begin_value() {
    arguments_.begin_value(std::string(setup_.constrained ? text_ : trim(text_)));
    quotes_call_ = false;
    last_tag_ = {};
    open_tags_ = 0;
    return enter(State::LineBreak);
  }

  Progress read_value(ReplyInput& in, ReplyOutput& out) {
    const auto tag = in.read_before(kTagsInValues, text_);
    const Seen end = tag ? ends_value(in) : Seen::NotYet;
    if (end == Seen::No) {
      text_ += in.take(tag->size());
      count_tag(*tag);
    }
    arguments_.stream_value(text_, out);
    if (end == Seen::Yes) return end_value(out);
    return end == Seen::No ? Advanced : Waiting;
  }

  void count_tag(std::string_view tag) {
    if (tag.ends_with(kParameter)) {
      ++open_tags_;
      quotes_call_ = quotes_call_ || last_tag_ == kFunction;
    }
    if (tag.ends_with(kParameterEnd) && open_tags_ > 0) --open_tags_;
    if (tag.ends_with(kFunctionEnd)) quotes_call_ = false;
    last_tag_ = tag;
  }

  Progress end_value(ReplyOutput& out) {
    arguments_.end_value(std::move(text_), out);
    return enter(State::Between);
  }

  // Whether the tag that comes next ends the value.
  Seen ends_value(ReplyInput& in) const {
    if (setup_.constrained) {
      return in.sees_any({"\n</parameter>\n<parameter=", "\n</parameter>\n</function>",
                          "\n</parameter/>\n<parameter=", "\n</parameter/>\n</function>"});
    }
    const Seen out_of_text = in.can_peek_further() ? Seen::NotYet : Seen::No;
    ReplyInput ahead = in.peek();
    const bool own_line = ahead.accept("\n") == Seen::Yes || text_.empty();
    const bool closed = ahead.accept(kParameterEnd) == Seen::Yes;
    if (!closed && (ahead.sees(kFunction) == Seen::Yes ||
                    (!own_line && ahead.sees(kParameter) == Seen::Yes))) {
      return Seen::No;
    }
    // Only a string can hold a tag: the value itself, or one line of a list or an object.
    const uint8_t types = arguments_.value_types();
    if ((types & kStringType) == 0 && (own_line || (types & (kArrayType | kObjectType)) == 0)) {
      return Seen::Yes;
    }

    // How far the tags are from those that the template writes. A missing one counts twice.
    int slips = closed ? 0 : 2;
    if (closed) {
      std::string spoiled;
      if (!ahead.read_until_any("<>\n", spoiled) && !ahead.ended()) return out_of_text;
      if (ahead.accept(">") != Seen::Yes || (!spoiled.empty() && spoiled != "/")) ++slips;
      const bool line_break = ahead.rest().starts_with("\n<");
      if (!ahead.skip()) return ahead.ended() ? Seen::Yes : out_of_text;
      if (own_lines_) slips += !own_line + !line_break;
    }
    const Seen next = ahead.sees_any({kParameter, kFunctionEnd, kCallEnd, kCall, kFunction});
    if (next != Seen::Yes) return next == Seen::No ? Seen::No : out_of_text;
    if (ahead.accept(kParameter) != Seen::Yes) return ends_call(in, ahead, slips);

    std::string key;
    if (!ahead.read_until_any("<>\n", key)) return ahead.cut_off() ? seen_if(closed) : out_of_text;
    if (ahead.accept(">") != Seen::Yes) return Seen::No;
    const Seen line_break = ahead.accept("\n");
    if (line_break == Seen::NotYet) return out_of_text;
    return begins_parameter(in, trim(key), slips + (own_lines_ && line_break == Seen::No));
  }

  Seen begins_parameter(ReplyInput& in, std::string_view key, int slips) const {
    using enum ValueSchema::Key;
    const ValueSchema::Key status = arguments_.schema().key(key);
    if (arguments_.is_given(key) || status == Forbidden) return Seen::No;
    if (status == Undeclared && (open_tags_ > 0 || slips > 1)) return Seen::No;
    if (slips == 0 && open_tags_ == 0) return Seen::Yes;

    const std::optional<std::string_view> rest = in.rest_of_reply();
    if (!rest) return Seen::NotYet;
    std::string_view later = rest->substr(rest->find(kParameter) + 1);
    later = later.substr(0, later.find("\n</function>\n</tool_call>\n<tool_call>"));
    if (later.find(str("\n</parameter>\n<parameter={}>", key)) != later.npos) return Seen::No;
    if (slips <= 1) return Seen::Yes;
    // Tags this far off are a part of the value, unless the call would be broken without them.
    return seen_if(!in.cut_off() && (std::ranges::count(arguments_.schema().required(), key) > 0 ||
                                     later.find("\n</parameter>") == later.npos));
  }

  // `ahead` is at a tag that ends the call or begins another.
  Seen ends_call(ReplyInput& in, ReplyInput& ahead, int slips) const {
    Seen ending = accept_all(ahead, {kFunctionEnd, kCallEnd});
    if (ending == Seen::No && !wrapped_) ending = Seen::Yes;
    const size_t tag_bytes = ahead.take_record().size();
    const bool is_clean = ending == Seen::Yes && slips == 0 && !quotes_call_;
    const bool is_last = !ahead.skip();
    if (is_clean && arguments_.missing_keys(arguments_.schema()) == 0 &&
        accept_all(ahead, {kCall, kFunction}) == Seen::Yes) {
      return Seen::Yes;
    }
    const std::optional<std::string_view> rest = in.rest_of_reply();
    if (!rest) return Seen::NotYet;
    if (has_surplus_end(rest->substr(tag_bytes), wrapped_)) return Seen::No;
    return seen_if(!in.cut_off() || is_clean || (is_last && slips < 2 && !quotes_call_));
  }

  const ReplySetup& setup_;
  const bool wrapped_;  // in <tool_call>
  std::string name_;
  BareArguments arguments_;

  // Of the value that is being read, whose text so far is `text_`:
  bool own_lines_ = false;    // it began on a new line, so the tags around it should too
  size_t open_tags_ = 0;      // parameter tags that it spells and has not closed
  bool quotes_call_ = false;  // it spells the start of a call, and not yet the end
  std::string_view last_tag_;
};

Rule xml_calls_rule(const ToolOffer& offer) {
  const MemberTags tags{.before_key = std::string(kParameter),
                        .after_key = ">\n",
                        .after_value = "\n</parameter/?>\n",
                        .end = std::string(kFunctionEnd)};
  const Rule function = any_tool(offer, [&](const Tool& tool) {
    return Rule::sequence({Rule::text(tool.name + ">\n"), tool.arguments_rule({.tags = tags})});
  });
  const Rule call = Rule::sequence(
      {Rule::markup("<tool_call>\n<function="), function, Rule::markup("\n</tool_call>")});
  return one_or_more(offer, call, "\n");
}

std::unique_ptr<CallReader> make_xml_reader(const ReplySetup& setup, std::string_view opener) {
  return std::make_unique<XmlReader>(setup, opener);
}

}  // namespace

const CallSyntax kQwenXmlCalls{.openers = {kCall, kFunction},
                               .closers = {kCallEnd},
                               .make_reader = make_xml_reader,
                               .rule = xml_calls_rule};

}  // namespace lanner
