#include "text/reply/reply_format.h"

#include <algorithm>

#include "base/json.h"
#include "base/option_name.h"
#include "text/chat/chat_template.h"
#include "text/chat/request_field.h"
#include "text/reply/reply_syntax.h"
#include "text/tokenizer/tokenizer.h"

namespace lanner {
namespace {

ReplySyntax recognize(std::string_view chat_template, const Tokenizer& tokenizer) {
  const auto writes = [&](std::string_view markup) {
    return chat_template.find(markup) != chat_template.npos;
  };
  const auto knows = [&](std::string_view markup) {
    return writes(markup) || tokenizer.find(markup).has_value();
  };
  if (writes("<|channel|>") && writes("<|message|>")) return {"harmony"};
  if (writes("<|tool_call>") || (writes("<|turn>") && knows("<|tool_call>"))) {
    return {"gemma", &kGemmaCalls, {"<|channel>thought", "<channel|>", "\n<channel|>", true}};
  }

  ReasoningSyntax reasoning;
  if (knows("<think>") || knows("</think>")) reasoning = {"<think>", "</think>", "\n</think>\n\n"};
  if (writes("[TOOL_CALLS]") || (writes("[INST]") && knows("[TOOL_CALLS]"))) {
    if (knows("[THINK]")) reasoning = {"[THINK]", "[/THINK]", "[/THINK]", true};
    const bool named = writes("[TOOL_CALLS]") ? writes("[ARGS]") : knows("[ARGS]");
    if (!named) return {"mistral-list", &kMistralListCalls, reasoning};
    return {"mistral", knows("[CALL_ID]") ? &kMistralIdentifiedCalls : &kMistralNamedCalls,
            reasoning};
  }
  if (writes("<｜tool▁calls▁begin｜>")) {
    if (writes("```json")) return {"deepseek-fenced", &kFencedDeepSeekCalls, reasoning};
    return {"deepseek", &kDeepSeekCalls, reasoning};
  }
  if (writes("<|tool_call_argument_begin|>")) return {"kimi", &kKimiCalls, reasoning};
  if (writes("<tool_call>") && writes("<arg_key>")) {
    const bool in_lines = writes("</arg_key>\n") || writes("</arg_key>\\n");
    return {"glm", in_lines ? &kGlmLineCalls : &kGlmCalls, reasoning};
  }
  if (writes("<|/tool|>")) return {"phi", &kPhiCalls, reasoning};
  if (writes("<|start_of_role|>") && writes("<|tool_call|>"))
    return {"granite", &kGraniteCalls, reasoning};
  if (writes("<TOOLCALL>")) return {"nemotron", &kNemotronCalls, reasoning};
  if (writes("<function=") && writes("<parameter=")) return {"qwen-xml", &kQwenXmlCalls, reasoning};
  if (writes("<tool_call>")) return {"hermes", &kHermesCalls, reasoning};
  if (writes("<|start_header_id|>")) return {"llama", &kLlamaCalls, reasoning};
  // A constraint can still force a call, and this is the form that most models have seen.
  return {"plain", &kHermesCalls, reasoning};
}

// The markups that a vocabulary may have as tokens of their own.
Markups markups_of(const ReplySyntax& syntax) {
  if (!syntax.calls) return kHarmonyMarkups;
  Markups all;
  for (const Markups* some :
       {&syntax.calls->openers, &syntax.calls->closers, &syntax.calls->inner_markups}) {
    all.insert(all.end(), some->begin(), some->end());
  }
  if (const std::string_view open = syntax.reasoning.open; !open.empty()) {
    all.push_back(open.substr(0, open.find_first_of(">]") + 1));
    all.push_back(syntax.reasoning.close);
  }
  return all;
}

// Granite 3, when told to think, is also told to put its answer between tags.
std::shared_ptr<const ReplySyntax> syntax_for_prompt(std::shared_ptr<const ReplySyntax> syntax,
                                                     std::string_view prompt) {
  if (syntax->calls != &kGraniteCalls ||
      prompt.find("between <response></response>") == prompt.npos) {
    return syntax;
  }
  const auto wrapped = std::make_shared<ReplySyntax>(*syntax);
  wrapped->special.insert(wrapped->special.end(), {"<response>", "</response>"});
  return wrapped;
}

// The text of the last message, if the reply is to continue it.
std::string continued_text(const RequestField& request) {
  if (!request["continue_final_message"].flag(false)) return "";
  const std::vector<RequestField> messages = request["messages"].items();
  if (messages.empty()) return "";
  const RequestField content = messages.back()["content"];
  if (!content.is_list()) return content.string_or_empty();
  std::string text;
  for (const RequestField& part : content.items()) {
    text += (part.is_string() ? part : part["text"]).string_or_empty();
  }
  return text;
}

}  // namespace

Rule any_tool(const ToolOffer& offer, const std::function<Rule(const Tool&)>& rule_of) {
  std::vector<Rule> alternatives;
  for (const auto& [name, tool] : offer.tools) alternatives.push_back(rule_of(tool));
  return Rule::choice(std::move(alternatives));
}

Rule one_or_more(const ToolOffer& offer, const Rule& call, const std::string& separator) {
  if (!offer.parallel) return call;
  return Rule::sequence({call, Rule::repeat(Rule::sequence({Rule::text(separator), call}), 0)});
}

std::unique_ptr<ReplyParser> ReplyPlan::make_parser() const {
  return setup_->syntax->calls ? make_tagged_parser(setup_) : make_harmony_parser(setup_);
}

ReplyFormat::ReplyFormat(std::string_view chat_template, const Tokenizer& tokenizer,
                         std::string_view sample_call) {
  ReplySyntax syntax = recognize(chat_template, tokenizer);
  for (const std::string_view markup : markups_of(syntax)) {
    const std::optional<Token> token = tokenizer.find(markup);
    if (!token || !tokenizer.is_special(*token)) continue;
    syntax.special.push_back(markup);
    markup_tokens_.push_back(*token);
  }
  syntax_ = std::make_shared<ReplySyntax>(std::move(syntax));
  reads_calls_ = sample_call.empty() || finds_call_in(sample_call);
}

// The sample starts somewhere before the model's own words, so each start is tried.
bool ReplyFormat::finds_call_in(std::string_view sample) const {
  const Json tool = {{"function", {{"name", kSampleFunction}}}};
  const ReplyPlan trial = plan({{"tools", Json::array({tool})}}, "");
  const size_t name = sample.find(kSampleFunction);
  for (size_t start = name + 1; start-- > 0;) {
    const std::unique_ptr<ReplyParser> parser = trial.make_parser();
    std::vector<ReplyEvent> events = parser->push(sample.substr(start));
    std::ranges::move(parser->finish(), std::back_inserter(events));
    auto event = std::ranges::find(events, ReplyEvent::Kind::ToolCall, &ReplyEvent::kind);
    if (event == events.end() || event->text != kSampleFunction) continue;
    std::string arguments;
    while (++event != events.end() && event->kind == ReplyEvent::Kind::Arguments) {
      arguments += event->text;
    }
    if (Json::parse(arguments, nullptr, false) == Json{{kSampleKey, kSampleValue}}) return true;
  }
  return false;
}

std::string_view ReplyFormat::name() const { return syntax_->name; }

bool ReplyFormat::has_reasoning() const {
  return !syntax_->calls || !syntax_->reasoning.open.empty();
}

bool ReplyFormat::is_markup(Token token) const {
  return std::ranges::find(markup_tokens_, token) != markup_tokens_.end();
}

ReplyPlan ReplyFormat::plan(const Json& request, std::string_view prompt,
                            const std::optional<Rule>& content) const {
  if (const RequestField tools = RequestField(request)["tools"];
      !reads_calls_ && !tools.items().empty()) {
    tools.reject(
        str("is not supported with this model: its chat template writes calls in a form that "
            "lanner cannot read. Leave it out, or give another template with {}",
            option_name("chat_template")));
  }
  const auto setup = std::make_shared<ReplySetup>(syntax_for_prompt(syntax_, prompt),
                                                  read_tool_offer(request), content);
  const bool tagged = syntax_->calls != nullptr;
  if (tagged) {
    read_tagged_prompt(prompt, continued_text(RequestField(request)), *setup);
  } else {
    read_harmony_prompt(prompt, *setup);
  }
  setup->constrained = content || setup->offer.needs_constraint();
  ReplyPlan plan;
  plan.setup_ = setup;
  if (setup->constrained) plan.constraint_ = tagged ? tagged_rule(*setup) : harmony_rule(*setup);
  return plan;
}

}  // namespace lanner
