// Calls that stand together in a section, each as a name and then its arguments in JSON:
//
//   DeepSeek V3.1     <calls begin><call begin>f<sep>{...}<call end><calls end>
//   DeepSeek V3, R1   <calls begin><call begin>function<sep>f\n```json\n{...}\n```<call end>...
//   Kimi K2           <section begin><call begin>functions.f:0<argument begin>{...}<call end>...

#include "base/error.h"
#include "text/reply/loose_json.h"
#include "text/reply/reply_syntax.h"

namespace lanner {
namespace {

using enum CallReader::Progress;

constexpr std::string_view kFence = "```", kJsonFence = "```json";

struct SectionForm {
  std::string_view section, call, divider, call_end, section_end;
  std::string_view before_name;
  bool fenced = false;    // the arguments are a block of Markdown code, and each call has a line
  bool numbered = false;  // a colon and a number follow the name
};

constexpr SectionForm kDeepSeekForm{"<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>",
                                    "<｜tool▁sep｜>", "<｜tool▁call▁end｜>",
                                    "<｜tool▁calls▁end｜>"};
constexpr SectionForm kFencedDeepSeekForm = [] {
  SectionForm form = kDeepSeekForm;
  form.before_name = "function<｜tool▁sep｜>";
  form.fenced = true;
  return form;
}();
constexpr SectionForm kKimiForm{.section = "<|tool_calls_section_begin|>",
                                .call = "<|tool_call_begin|>",
                                .divider = "<|tool_call_argument_begin|>",
                                .call_end = "<|tool_call_end|>",
                                .section_end = "<|tool_calls_section_end|>",
                                .before_name = "functions.",
                                .numbered = true};

enum class SectionState : uint8_t { Start, BeforeName, Name, AfterName, Arguments, End };

// One call, and the start of the section if it is the first.
class SectionReader final : public SteppingReader<SectionState> {
 public:
  SectionReader(const ToolOffer& offer, const SectionForm& form) : offer_(offer), form_(form) {}

  Progress step(ReplyInput& in, ReplyOutput& out) override {
    switch (state_) {
      case State::Start: return pass(in, form_.call) ? enter(State::BeforeName) : Waiting;
      case State::BeforeName: return pass(in, form_.before_name) ? enter(State::Name) : Waiting;
      case State::Name:
        if (!in.read_until_any(kNameEnds, name_)) return Waiting;
        if (form_.numbered) drop_number();
        return name_.empty() ? Done : enter(State::AfterName);
      case State::AfterName: return begin_call(in, out);
      case State::Arguments:
        return stream_arguments(*arguments_, in, out) ? enter(State::End) : Waiting;
      case State::End: break;
    }
    return !form_.fenced || pass(in, kFence) ? Done : Waiting;
  }

 private:
  // Takes the markup if it comes next, since a model may leave it out. False until that is known.
  static bool pass(ReplyInput& in, std::string_view markup) {
    return in.skip() && in.accept(markup) != Seen::NotYet;
  }

  void drop_number() {
    const size_t colon = name_.find_last_not_of("0123456789");
    if (colon != name_.npos && name_[colon] == ':') name_.resize(colon);
  }

  Progress begin_call(ReplyInput& in, ReplyOutput& out) {
    if (!in.skip()) return Waiting;
    for (const std::string_view markup : {form_.divider, kJsonFence, kFence}) {
      const Seen seen = in.accept(markup);
      if (seen != Seen::No) return seen == Seen::Yes ? Advanced : Waiting;
    }
    if (in.rest()[0] == '{') {
      out.begin_call(name_);
      arguments_.emplace(LooseJsonReader::Notation::Json,
                         Markups{form_.call_end, form_.call, form_.section_end, kFence},
                         offer_.schema_of(name_));
      return enter(State::Arguments);
    }
    const Seen end = in.sees(form_.call_end);
    if (end == Seen::Yes) {
      out.begin_call(name_);
      out.end_call();
    }
    return end == Seen::NotYet ? Waiting : Done;
  }

  const ToolOffer& offer_;
  const SectionForm& form_;
  std::string name_;
  std::optional<LooseJsonReader> arguments_;
};

Rule section_rule(const ToolOffer& offer, const SectionForm& form) {
  const Rule divider = Rule::markup(form.fenced ? "\n```json\n" : std::string(form.divider));
  const Rule after_name =
      form.numbered ? Rule::sequence({Rule::regex(":[0-9]{1,6}"), divider}) : divider;
  const Rule function = any_tool(offer, [&](const Tool& tool) {
    return Rule::sequence({Rule::text(tool.name), after_name, tool.arguments_rule()});
  });
  const Rule call =
      Rule::sequence({Rule::markup(str("{}{}", form.call, form.before_name)), function,
                      Rule::markup(str("{}{}", form.fenced ? "\n```" : "", form.call_end))});
  return Rule::sequence({Rule::markup(std::string(form.section)),
                         one_or_more(offer, call, form.fenced ? "\n" : ""),
                         Rule::markup(std::string(form.section_end))});
}

template <const SectionForm& form>
CallSyntax section_syntax() {
  const auto make_reader = [](const ReplySetup& setup,
                              std::string_view) -> std::unique_ptr<CallReader> {
    return std::make_unique<SectionReader>(setup.offer, form);
  };
  return {.openers = {form.section, form.call},
          .closers = {form.call_end, form.section_end},
          .inner_markups = {form.divider},
          .make_reader = make_reader,
          .rule = [](const ToolOffer& offer) { return section_rule(offer, form); }};
}

}  // namespace

const CallSyntax kDeepSeekCalls = section_syntax<kDeepSeekForm>();
const CallSyntax kFencedDeepSeekCalls = section_syntax<kFencedDeepSeekForm>();
const CallSyntax kKimiCalls = section_syntax<kKimiForm>();

}  // namespace lanner
