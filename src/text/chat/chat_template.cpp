#include "text/chat/chat_template.h"

#include <algorithm>
#include <array>

#include "base/json.h"
#include "base/option_name.h"
#include "checkpoint/model_files.h"
#include "checkpoint/template_sources.h"
#include "text/chat/adaptation.h"
#include "text/chat/effort.h"
#include "text/jinja/template.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/utf8.h"

namespace lanner {
namespace {

using jinja::Dict;
using jinja::Text;

constexpr jinja::Limits kProbeLimits{.steps = 100'000, .memory_bytes = 16 << 20};
// Put at the end of a message to find where the template has put that.
constexpr std::string_view kEndMark = "CONTINUE_FINAL_MESSAGE_TAG";

jinja::Template parse_template(const TemplateSource& source) {
  std::string_view text = source.text;
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  if (text.find_first_not_of(" \t\r\n") == text.npos) fail("{} is empty", source.name);
  if (valid_utf8_prefix(text) != text.size() || text.find('\0') != text.npos) {
    fail("{} is not UTF-8 text; save it as that", source.name);
  }
  try {
    return jinja::Template(text);
  } catch (const jinja::TemplateError& error) {
    fail("{} is not a valid template: {}", source.name, error.what());
  }
}

int64_t steps_earned_by(const Json& value) {
  constexpr int64_t kPerValue = 10'000, kPerByte = 10;  // some templates are quadratic in messages
  if (value.is_string())
    return kPerValue + kPerByte * std::ssize(value.get_ref<const std::string&>());
  int64_t steps = kPerValue;
  if (!value.is_structured()) return steps;
  for (const Json& item : value) steps += steps_earned_by(item);
  return steps;
}

// Only a long conversation gets all of the limit, so a template that runs away is soon stopped.
jinja::Limits limits_for(const Json& request) {
  constexpr int64_t kLeastSteps = 5'000'000;
  return {.steps = std::min(kLeastSteps + steps_earned_by(request), jinja::Limits().steps)};
}

void truncate(MarkedText& marked, size_t size) {
  marked.text.resize(size);
  std::erase_if(marked.from_request, [&](const ByteRange& range) { return range.begin >= size; });
  for (ByteRange& range : marked.from_request) range.end = std::min(range.end, size);
}

void cut_at_end_mark(MarkedText& marked) {
  size_t end = marked.text.rfind(kEndMark);
  if (end == std::string::npos) {
    fail<InvalidRequest>("the last message cannot be continued: the chat template leaves it out");
  }
  // If the space after the mark is gone, the template trims messages, and would trim this one.
  if (marked.text[end + kEndMark.size()] != ' ') {
    end = stripped(std::string_view(marked.text).substr(0, end), jinja::Ends::Right).end;
  }
  truncate(marked, end);
}

// The start of the first message from the user, which a template may have trimmed.
std::string first_words(const Conversation& conversation) {
  constexpr size_t kEnoughBytes = 64;
  const auto message = std::ranges::find(conversation.messages, "user", &Message::role);
  if (message == conversation.messages.end() || message->content.empty()) return "";
  const std::string& text = message->content[0].text;
  const ByteRange words = stripped(text, jinja::Ends::Both);
  return text.substr(words.begin, std::min(words.end - words.begin, kEnoughBytes));
}

size_t find_span_starting(const MarkedText& marked, std::string_view words) {
  if (words.empty()) return 0;
  for (const ByteRange& range : marked.from_request) {
    const auto span = std::string_view(marked.text).substr(range.begin, range.end - range.begin);
    if (span.substr(stripped(span, jinja::Ends::Left).begin).starts_with(words)) return range.begin;
  }
  return 0;
}

// One template, and what probing has found out about it.
class Renderer {
 public:
  Renderer(TemplateSource source, const Tokenizer& tokenizer)
      : source_(std::move(source)),
        template_(parse_template(source_)),
        reply_markup_(tokenizer.reply_markup()) {
    for (const auto& [name, token] : {std::pair{"bos_token", tokenizer.bos()},
                                      {"eos_token", tokenizer.eos()},
                                      {"pad_token", tokenizer.pad()}}) {
      if (token) constants_.emplace_back(name, Text(tokenizer.bytes(*token)));
    }
    for (const std::string_view markup : kCallTextTokens) {
      const std::optional<Token> token = tokenizer.find(markup);
      if (token) reply_markup_.add({.id = *token, .content = std::string(markup)});
    }
    constants_.emplace_back("documents", jinja::Value::none());
    traits_ = probe(source_.text, [&](Dict variables) { return try_render(std::move(variables)); });
    for (size_t level = 0; level < efforts_.size(); ++level) {
      efforts_[level] = nearest_effort(level);
    }
  }

  const std::string& source() const { return source_.text; }
  std::string_view sample_call() const { return traits_.sample_call; }

  // Probing tries only a few conversations. If the template refuses some other shape, it gets the
  // same messages as plain turns. If it refuses those too, the first error is the one to report.
  ChatPrompt render(Conversation conversation, const Json& request) const {
    check(conversation);
    const jinja::Limits limits = limits_for(request);
    const bool is_one_message = conversation.messages.size() == 1;
    try {
      return render_as(traits_, std::move(conversation), limits);
    } catch (const InvalidRequest& first_error) {
      if (is_one_message) throw;
      try {
        return render_as(with_plain_turns(traits_), read_conversation(request), limits);
      } catch (const InvalidRequest&) {
        throw first_error;
      }
    }
  }

 private:
  ChatPrompt render_as(const TemplateTraits& traits, Conversation conversation,
                       const jinja::Limits& limits) const {
    const bool continues = conversation.continue_final_message;
    const bool adds_prompt = conversation.add_generation_prompt;
    if (continues) {
      std::vector<ContentPart>& content = conversation.messages.back().content;
      if (content.empty() || content.back().image) content.emplace_back();
      content.back().text.append(kEndMark).append(" ");
    }
    const std::string words = first_words(conversation);
    Dict variables = variables_for(std::move(conversation), traits);
    ChatPrompt prompt{run(variables, limits)};
    if (continues) cut_at_end_mark(prompt.text);
    const std::string& text = prompt.text.text;
    prompt.system_end = find_span_starting(prompt.text, words);
    prompt.messages_end = text.size();
    if (!adds_prompt) return prompt;

    variables.set("add_generation_prompt", false);
    try {
      const std::string messages = run(variables, limits).text;
      prompt.messages_end = std::ranges::mismatch(text, messages).in1 - text.begin();
    } catch (const InvalidRequest&) {
      // The template insists on a generation prompt, so all of it is as likely to be shared.
    }
    return prompt;
  }

  void check(const Conversation& conversation) const {
    if (traits_.image_placeholder.empty() &&
        std::ranges::any_of(conversation.messages, &Message::has_images)) {
      fail<InvalidRequest>("the chat template has no place for an image; give one that has with {}",
                           option_name("chat_template"));
    }
    std::set<std::string_view> checked;
    for (const Message& message : conversation.messages) {
      if (is_standard_role(message.role) || !checked.insert(message.role).second) continue;
      if (message.role.empty() || !quotes(source(), message.role)) {
        fail<InvalidRequest>(
            "messages[{}].role is '{}'; it must be system, developer, user, assistant or tool",
            &message - conversation.messages.data(), message.role.substr(0, 40));
      }
    }
  }

  std::optional<std::string> try_render(Dict variables) const {
    for (const auto& [name, value] : constants_) variables.set(name, value);
    try {
      return template_.render(variables, kProbeLimits).text;
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  bool renders_effort(std::string_view name, bool thinks) const {
    Dict variables = adapt({.messages = {{.role = "user", .content = {{"Hi"}}}}}, traits_);
    variables.set("reasoning_effort", Text(name));
    variables.set("enable_thinking", thinks);
    return try_render(std::move(variables)).has_value();
  }

  // A template that checks the level knows those that it renders. Any other is taken to know low,
  // medium, high and the levels that it quotes. Of two levels that are equally near, the one
  // on the side of "high" wins, and for "high" itself the higher. Only "none" becomes "none".
  std::string_view nearest_effort(size_t wanted) const {
    const bool thinks = wanted != 0;
    const bool checks_level = !renders_effort("unknown", thinks);
    const auto takes = [&](size_t level) {
      if (level >= kEffortLevels.size() || (level == 0 && thinks)) return false;
      const std::string_view name = kEffortLevels[level];
      const bool usual = name == "low" || name == "medium" || name == "high";
      return (checks_level || usual || quotes(source(), name)) && renders_effort(name, thinks);
    };
    const int first_side = wanted > kHighEffort ? -1 : 1;
    for (int distance = 0; distance < std::ssize(kEffortLevels); ++distance) {
      for (const int side : {first_side, -first_side}) {
        const int level = static_cast<int>(wanted) + side * distance;
        if (level >= 0 && takes(level)) return kEffortLevels[level];
      }
    }
    return {};
  }

  Dict variables_for(Conversation conversation, const TemplateTraits& traits) const {
    std::vector<Dict::Entry> entries = constants_;
    if (const std::optional<size_t> effort = conversation.effort) {
      const std::string_view level = efforts_[*effort];
      if (!level.empty()) entries.emplace_back("reasoning_effort", Text(level));
      entries.emplace_back("enable_thinking", *effort != 0);
    }
    std::ranges::move(conversation.variables, std::back_inserter(entries));
    Dict variables = adapt(std::move(conversation), traits, reply_markup_);
    for (const auto& [name, value] : entries) variables.set(name, value);
    // The name that DeepSeek V3.1 and Granite 3 have for it.
    const jinja::Value* thinks = variables.find("enable_thinking");
    if (thinks && !variables.find("thinking") &&
        source().find("enable_thinking") == std::string::npos) {
      variables.set("thinking", jinja::Value(*thinks));
    }
    return variables;
  }

  // The messages go to clients, so they name no file.
  MarkedText run(const Dict& variables, const jinja::Limits& limits) const {
    try {
      return template_.render(variables, limits);
    } catch (const jinja::Refusal& refusal) {
      fail<InvalidRequest>("the chat template refuses this request: {}", refusal.what());
    } catch (const jinja::TemplateError& error) {
      fail<InvalidRequest>("the chat template fails on this request: {}", error.what());
    }
  }

  TemplateSource source_;
  jinja::Template template_;
  std::vector<Dict::Entry> constants_;
  AddedTokenFinder reply_markup_;
  TemplateTraits traits_;
  // For each of kEffortLevels, the level that the template gets; empty if it takes none.
  std::array<std::string_view, kEffortLevels.size()> efforts_;
};

}  // namespace

struct ChatTemplate::Parts {
  std::optional<Renderer> main, for_tools;
  std::string broken_source;  // so that the model does not pass for one without a template
  std::string why_none = "this model has no chat template";
};

ChatTemplate ChatTemplate::load(const ModelFiles& files, const Tokenizer& tokenizer) {
  const auto parts = std::make_shared<Parts>();
  std::optional<TemplateSource> main;
  try {
    if ((main = find_template(files, "default"))) parts->main.emplace(*main, tokenizer);
    if (auto source = find_template(files, "tool_use"))
      parts->for_tools.emplace(*source, tokenizer);
  } catch (const Error& error) {
    parts->main.reset();
    if (main) parts->broken_source = std::move(main->text);
    parts->why_none = error.what();
  }
  return ChatTemplate(parts);
}

ChatTemplate ChatTemplate::from_source(std::string source, std::string name,
                                       const Tokenizer& tokenizer) {
  const auto parts = std::make_shared<Parts>();
  parts->main.emplace(TemplateSource{std::move(source), std::move(name)}, tokenizer);
  return ChatTemplate(parts);
}

const std::string& ChatTemplate::source() const {
  return parts_->main ? parts_->main->source() : parts_->broken_source;
}

std::string_view ChatTemplate::sample_call() const {
  const std::optional<Renderer>& renderer = parts_->for_tools ? parts_->for_tools : parts_->main;
  return renderer ? renderer->sample_call() : "";
}

ChatPrompt ChatTemplate::render(const Json& request) const {
  Conversation conversation = read_conversation(request);
  const bool for_tools = parts_->for_tools && !conversation.tools.empty();
  const std::optional<Renderer>& renderer = for_tools ? parts_->for_tools : parts_->main;
  if (!renderer) {
    fail<InvalidRequest>("{}; give one with {}, or send a raw prompt in place of messages",
                         parts_->why_none, option_name("chat_template"));
  }
  return renderer->render(std::move(conversation), request);
}

}  // namespace lanner
