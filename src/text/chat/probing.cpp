// Finds out what a template can take, by rendering small conversations. Their words start with P,
// as in "Puser", so that a search of the output cannot hit the template's own text.

#include <algorithm>
#include <initializer_list>

#include "base/json.h"
#include "text/chat/adaptation.h"

namespace lanner {
namespace {

using Render = std::function<std::optional<std::string>(jinja::Dict)>;
using Words = std::initializer_list<std::string_view>;

constexpr std::string_view kTool = R"({"type": "function", "function": {"name": "Ptool",
    "description": "Does.", "parameters": {"type": "object", "required": ["Pkey"],
    "properties": {"Pkey": {"type": "string", "description": "Key."}}}}})";
constexpr std::string_view kBareTool = R"({"type": "function", "function": {"name": "Ptool"}})";

Message say(const char* role, const char* text) { return {.role = role, .content = {{text}}}; }

Message calling(int count = 1) {
  Message message{.role = "assistant"};
  for (int i = 0; i < count; ++i) {
    message.calls.push_back({str("call_of_probe_{}", i), "Ptool",
                             jinja::Dict::of({{"Pkey", i == 0 ? "Pvalue" : "Pother"}})});
  }
  return message;
}

Message result(int index = 0) {
  return {.role = "tool", .content = {{"Presult"}}, .call_id = str("call_of_probe_{}", index)};
}

class Prober {
 public:
  explicit Prober(const Render& render) : render_(render) {}

  TemplateTraits run(std::string_view source) {
    traits_.numbered_call_ids = source.find("<|tool_call_argument_begin|>") != source.npos;
    traits_.developer = quotes(source, "developer");
    settle(traits_.no_tools_as_none, [&] { return shows({user_}); });
    settle(traits_.string_content, [&] { return shows({user_}, {"Puser"}); });
    probe_roles();
    offer(kTool);
    settle(traits_.tools_as_variable, [&] { return shows({user_}, {"Ptool"}); });
    const bool shows_tools = shows({user_}, {"Ptool"});
    settle(traits_.no_user_with_tools, [&] { return shows({system_}, {"Psystem"}); });
    probe_calls();
    traits_.sample_call = find_sample_call();
    probe_broken_calls();
    probe_parts();
    probe_images();
    offer(kBareTool);
    settle(traits_.bare_tools, [&] { return shows({user_}); });
    // These come last, so that the probes above see only what the template itself writes.
    traits_.tools = shows_tools;
    traits_.call_text = call_text_for(source);
    return traits_;
  }

 private:
  void offer(std::string_view tool) {
    tools_ = {jinja::Value::from_json(parse_json(tool, "a tool"), jinja::Origin::Request)};
  }

  std::optional<std::string> rendered(std::vector<Message> messages) const {
    return render_(adapt({.messages = std::move(messages), .tools = tools_}, traits_));
  }

  // Whether the messages render, with all of `wanted` in order and none of `unwanted`.
  bool shows(std::vector<Message> messages, Words wanted = {}, Words unwanted = {}) const {
    const auto text = rendered(std::move(messages));
    if (!text) return false;
    size_t position = 0;
    for (const std::string_view word : wanted) position = text->find(word, position);
    for (const std::string_view word : unwanted) {
      if (text->find(word) != std::string::npos) return false;
    }
    return position != std::string::npos;
  }

  // Leaves the trait true, unless the test passes only with it false.
  static void settle(bool& trait, const std::function<bool()>& passes) {
    trait = true;
    if (passes()) return;
    trait = false;
    trait = !passes();
  }

  void probe_roles() {
    const Message late = say("system", "Plate");
    settle(traits_.repeated_user, [&] { return shows({user_, user_}); });
    settle(traits_.repeated_assistant,
           [&] { return shows({user_, assistant_, assistant_, user_}); });
    settle(traits_.system, [&] { return shows({system_, user_}, {"Psystem"}); });
    settle(traits_.system_without_last_user,
           [&] { return shows({system_, user_, assistant_}, {"Psystem"}); });
    settle(traits_.late_system, [&] {
      return shows({system_, user_, assistant_, late, user_}, {"Passistant", "Plate"}) &&
             shows({user_, assistant_, user_, late}, {"Passistant", "Plate"});
    });
    settle(traits_.empty_assistant, [&] { return shows({user_, say("assistant", ""), user_}); });
    settle(traits_.assistant_first, [&] { return shows({assistant_, user_}); });
    settle(traits_.no_user, [&] { return shows({system_}, {"Psystem"}); });
  }

  // The first spelling of a call that the template shows, or else that it at least accepts.
  bool find_spelling_of_calls(const std::vector<Message>& messages) {
    using enum TemplateTraits::Nothing;
    for (const bool shown : {true, false}) {
      for (const bool decoded : {true, false}) {
        for (const auto nothing : {Absent, Empty, None}) {
          traits_.decoded_arguments = decoded;
          traits_.content_beside_calls = nothing;
          if (shown ? shows(messages, {"Pvalue"}, {"{'Pkey': 'Pvalue"}) : shows(messages)) {
            return true;
          }
        }
      }
    }
    return false;
  }

  void probe_calls() {
    Message thoughtful = calling();
    thoughtful.reasoning = "Preasoning";
    const std::vector<Message> exchange = {user_, calling(),  result(), assistant_,
                                           user_, thoughtful, result()};
    traits_.any_call_id = traits_.nameless_results = false;
    if (!find_spelling_of_calls(exchange)) {
      traits_.calls = false;
      traits_.calls = !shows(exchange);
    }
    settle(traits_.any_call_id, [&] { return shows(exchange); });
    settle(traits_.nameless_results, [&] { return shows(exchange); });
    if (traits_.calls) settle(traits_.calls, [&] { return shows(exchange, {"Presult"}); });
    Message other = calling();
    other.calls[0] = {"other", "Pother", jinja::Dict()};
    settle(traits_.shown_calls, [&] {
      return rendered({user_, calling(), result()}) != rendered({user_, other, result()});
    });
    const std::vector<Message> two_calls = {user_, calling(2), result(0), result(1)};
    settle(traits_.parallel_calls, [&] { return shows(two_calls); });
    if (traits_.parallel_calls) {  // gpt-oss's takes several calls, and shows only the first
      settle(traits_.parallel_calls, [&] { return shows(two_calls, {"Pvalue", "Pother"}); });
    }
    settle(traits_.user_after_result, [&] { return shows({user_, calling(), result(), user_}); });
    thoughtful.content = assistant_.content;
    settle(traits_.reasoning_beside_content, [&] { return shows({user_, thoughtful, result()}); });
  }

  // From the user's words to the result, or the part of that near the call's argument.
  std::string find_sample_call() const {
    constexpr size_t kReach = 300;
    const auto text = rendered({user_, calling(), result()});
    if (!text || !traits_.calls || !traits_.shown_calls) return "";
    const size_t user = text->find("Puser"), value = text->find("Pvalue", user);
    if (value == text->npos) return "";
    const size_t start = std::max(user, value - std::min(value, kReach));
    return text->substr(start, std::min(text->find("Presult", value), value + kReach) - start);
  }

  void probe_broken_calls() {
    settle(traits_.unanswered_calls, [&] { return shows({user_, calling(), user_}); });
    Message cut_off = calling();
    cut_off.calls[0].arguments = {};
    cut_off.calls[0].arguments_text = R"({"Pkey": "Pvalue)";
    traits_.text_arguments = shows({user_, cut_off, result()}, {"Pvalue"});
  }

  void probe_parts() {
    const std::vector<Message> plain = {system_, user_, calling(), result(), assistant_, user_};
    for (const size_t index : {0, 1, 3, 4}) {
      std::vector<Message> messages = plain;
      messages[index].content = {{"Pfirst"}, {"Psecond"}};
      const auto role = traits_.roles_with_parts.insert(messages[index].role).first;
      if (!shows(messages, {"Pfirst", "Psecond"}, {"Pfirst'", "Pfirst\""})) {
        traits_.roles_with_parts.erase(role);
      }
    }
    const Message thinking{.role = "assistant", .content = {{"Pfirst", true}, {"Psecond"}}};
    traits_.thinking_parts = true;
    traits_.thinking_parts = shows({user_, thinking}, {"Pfirst", "Psecond"});
  }

  // The placeholder is what an image adds to the prompt. A template that knows no images adds
  // nothing, or prints the part as Python would.
  std::string find_image_placeholder() const {
    const ContentPart first{"Pfirst"}, second{"Psecond"};
    const auto with = rendered({{.role = "user", .content = {first, {.image = 0}, second}}});
    const auto twice =
        rendered({{.role = "user", .content = {first, {.image = 0}, {.image = 1}, second}}});
    const auto without = rendered({{.role = "user", .content = {first, second}}});
    if (!with || !twice || !without || twice->size() <= with->size()) return "";
    const size_t start = std::ranges::mismatch(*with, *without).in1 - with->begin();
    const std::string added = with->substr(start, twice->size() - with->size());
    return added.find_first_not_of(" \n") == added.npos || quotes(*with, "image") ? "" : added;
  }

  void probe_images() {
    traits_.roles_with_images = {"user"};
    traits_.image_placeholder = find_image_placeholder();
    const ByteRange word = stripped(traits_.image_placeholder, jinja::Ends::Both);
    if (word.begin >= word.end) return;
    const std::string mark = traits_.image_placeholder.substr(word.begin, word.end - word.begin);
    Message shown = result();
    shown.content.push_back({.image = 0});
    traits_.roles_with_images.insert("tool");
    if (!shows({user_, calling(), shown}, {"Presult", mark}))
      traits_.roles_with_images.erase("tool");
  }

  const Render& render_;
  const Message system_ = say("system", "Psystem");
  const Message user_ = say("user", "Puser"), assistant_ = say("assistant", "Passistant");
  std::vector<jinja::Value> tools_;
  TemplateTraits traits_;
};

}  // namespace

bool quotes(std::string_view source, std::string_view word) {
  return source.find(str("'{}'", word)) != source.npos ||
         source.find(str("\"{}\"", word)) != source.npos;
}

TemplateTraits probe(std::string_view source, const Render& render) {
  return Prober(render).run(source);
}

}  // namespace lanner
