#include "text/chat/adaptation.h"

#include <algorithm>
#include <unordered_map>

#include "text/jinja/printing.h"

namespace lanner {
namespace {

using jinja::Dict;
using jinja::Origin;
using jinja::Text;
using jinja::Value;
using Messages = std::vector<Message>;

Value marked_text(std::string_view text) { return Text(text, Origin::Request); }

// Marks the text as the request's, except for what `markup` finds in it. Only an image may become
// a placeholder's token.
Text marked_but_for(std::string_view text, const AddedTokenFinder& markup,
                    const TemplateTraits& traits) {
  Text marked;
  while (const auto match = markup.find(text, marked.size(), {})) {
    const auto [begin, end] = match->range;
    const std::string_view token = text.substr(begin, end - begin);
    const bool is_placeholder = traits.image_placeholder.find(token) != std::string::npos;
    marked.append(text.substr(marked.size(), begin - marked.size()), Origin::Request);
    marked.append(token, is_placeholder ? Origin::Request : Origin::Template);
  }
  marked.append(text.substr(marked.size()), Origin::Request);
  return marked;
}

void append_paragraph(std::string& text, std::string_view more) {
  if (!text.empty() && !more.empty()) text += "\n\n";
  text += more;
}

// Joins the text parts that no image divides, and moves thinking parts to the reasoning.
void flatten(Message& message) {
  std::vector<ContentPart> parts;
  for (ContentPart& part : message.content) {
    if (part.thinking) {
      if (!message.reasoning) message.reasoning.emplace();
      append_paragraph(*message.reasoning, part.text);
    } else if (part.image || parts.empty() || parts.back().image) {
      parts.push_back(std::move(part));
    } else {
      parts.back().text.append("\n").append(part.text);
    }
  }
  message.content = std::move(parts);
}

// The text that ends the message, which is all of its text unless it has images.
std::string& text_of(Message& message) {
  flatten(message);
  if (message.content.empty() || message.content.back().image) message.content.emplace_back();
  return message.content.back().text;
}

// The text that opens the message.
std::string& first_text_of(Message& message) {
  flatten(message);
  std::vector<ContentPart>& parts = message.content;
  if (parts.empty() || parts.front().image) parts.emplace(parts.begin());
  return parts.front().text;
}

// Each message for which `joins(previous, message)` holds becomes a paragraph of the previous one.
template <class Joins>
void merge(Messages& messages, Joins joins) {
  Messages merged;
  for (Message& message : messages) {
    if (merged.empty() || !joins(merged.back(), message)) {
      merged.push_back(std::move(message));
      continue;
    }
    append_paragraph(text_of(merged.back()), first_text_of(message));
    std::move(message.content.begin() + 1, message.content.end(),
              std::back_inserter(merged.back().content));
  }
  messages = std::move(merged);
}

void place_system_messages(Messages& messages, const TemplateTraits& traits) {
  const auto instructs = [](const Message& message) {
    return message.role == "system" || message.role == "developer";
  };
  bool leading = true;
  merge(messages, [&](const Message& first, const Message& message) {
    leading = leading && instructs(first) && instructs(message);
    return leading && (!traits.late_system || first.role != message.role);
  });
  const bool shows_first =
      traits.system && (traits.system_without_last_user || messages.back().role == "user");
  for (Message& message : messages) {
    if (!instructs(message)) continue;
    const bool first = &message == messages.data();
    if (!traits.developer || !first) message.role = "system";
    // Moving it to the top would spoil the cached prefix of the whole conversation.
    if (!(first ? shows_first : traits.late_system)) message.role = "user";
  }
}

std::string arguments_text(const PastCall& call) {
  if (!call.arguments_text.empty()) return call.arguments_text;
  return std::string(to_json(call.arguments, {}).view());
}

void write_calls_as_text(Message& message, const TemplateTraits& traits) {
  if (message.calls.empty()) return;
  const CallText& form = traits.call_text;
  std::string calls;
  for (const PastCall& call : std::exchange(message.calls, {})) {
    const Value quoted = to_json(marked_text(call.name), {});
    const std::string_view name = quoted.view().substr(1, quoted.view().size() - 2);
    calls += str("{}{}{}{}{}{}", calls.empty() ? form.open : form.separator, form.head, name,
                 form.middle, arguments_text(call), form.tail);
  }
  append_paragraph(text_of(message), calls.append(form.close));
}

// It is put in if there is none.
Message& system_message(Messages& messages) {
  if (messages[0].role != "system" && messages[0].role != "developer") {
    messages.insert(messages.begin(), {.role = "system"});
  }
  return messages[0];
}

void describe_tools_in_system_message(Conversation& conversation, const TemplateTraits& traits) {
  std::string description = "You can call these tools:\n";
  for (const Value& tool : conversation.tools) {
    description.append(to_json(*tool.dict().find("function"), {}).view()).append("\n");
  }
  Message example{.calls = {{.name = "NAME", .arguments_text = "{...}"}}};
  write_calls_as_text(example, traits);
  description += "To call one, write:\n" + text_of(example);
  append_paragraph(text_of(system_message(conversation.messages)), description);
}

void give_tools_to_system_message(Conversation& conversation) {
  std::vector<Value> functions;
  for (const Value& tool : conversation.tools) functions.push_back(*tool.dict().find("function"));
  const Value json = to_json(Value(std::move(functions)), {});
  system_message(conversation.messages)
      .other_fields.emplace_back("tools", marked_text(json.view()));
}

// A client does not run a call that was cut off, so no result follows it.
void write_unanswered_calls_as_text(Messages& messages, const TemplateTraits& traits) {
  for (size_t i = 0; i + 1 < messages.size(); ++i) {
    if (messages[i + 1].role != "tool") write_calls_as_text(messages[i], traits);
  }
}

void drop_empty_answers(Messages& messages) {
  std::erase_if(messages, [](const Message& message) {
    return message.role == "assistant" && message.calls.empty() && !message.has_images() &&
           std::ranges::all_of(message.content, &std::string::empty, &ContentPart::text);
  });
}

// To Qwen's templates, a user's message in <tool_response> tags is a tool's result.
bool is_from_user(const Message& message) {
  if (message.role != "user") return false;
  if (message.content.empty()) return true;
  const std::string& text = message.content[0].text;
  const size_t start = stripped(text, jinja::Ends::Left).begin;
  return !std::string_view(text).substr(start).starts_with("<tool_response>");
}

// For a template that demands a user's message, or one before the assistant's first. With no user
// at all, the last opening instruction takes that role; otherwise an empty message is put in.
void supply_user_message(Messages& messages, bool needs_one, bool needs_it_first) {
  const auto first = std::ranges::find_if(messages, [](const Message& message) {
    return message.role != "system" && message.role != "developer";
  });
  const bool missing = needs_one && std::ranges::none_of(messages, is_from_user);
  if (missing && first != messages.begin()) {
    std::prev(first)->role = "user";
  } else if (missing || (needs_it_first && first != messages.end() && first->role == "assistant")) {
    messages.insert(first, Message{.role = "user", .content = {{""}}});
  }
}

void write_tool_use_as_text(Messages& messages, const TemplateTraits& traits) {
  for (Message& message : messages) {
    write_calls_as_text(message, traits);
    if (message.role != "tool") continue;
    first_text_of(message).insert(0, "<tool_response>\n");
    text_of(message).append("\n</tool_response>");
    message.role = "user";
  }
}

// Gives each call a message of its own, followed by its result.
void separate_calls(Messages& messages) {
  Messages separated;
  for (size_t i = 0; i < messages.size();) {
    Message& message = messages[i++];
    std::vector<PastCall> calls = std::exchange(message.calls, {});
    separated.push_back(std::move(message));
    if (calls.empty()) continue;

    std::unordered_map<std::string_view, size_t> place_of;
    for (size_t k = 0; k < calls.size(); ++k) place_of.emplace(calls[k].id, k);
    std::vector<Messages> results(calls.size());
    for (size_t k = 0; i < messages.size() && messages[i].role == "tool"; ++i, ++k) {
      const auto found = place_of.find(messages[i].call_id);
      const bool named = found != place_of.end() && !found->first.empty();
      results[named ? found->second : std::min(k, calls.size() - 1)].push_back(
          std::move(messages[i]));
    }
    for (size_t k = 0; k < calls.size(); ++k) {
      if (k > 0) separated.push_back({.role = "assistant"});
      separated.back().calls.push_back(std::move(calls[k]));
      std::ranges::move(results[k], std::back_inserter(separated));
    }
  }
  messages = std::move(separated);
}

// Placeholders are all alike, so only their order says which image each stands for.
void require_images_in_order(const Messages& messages) {
  int next = 0;
  for (const Message& message : messages) {
    for (const ContentPart& part : message.content) {
      if (part.image && *part.image != next++) {
        fail<InvalidRequest>("tool results with images must be in the order of their calls");
      }
    }
  }
}

void name_results(Messages& messages) {
  std::unordered_map<std::string_view, std::string_view> name_of;
  for (Message& message : messages) {
    for (const PastCall& call : message.calls) name_of[call.id] = call.name;
    if (message.role == "tool" && message.name.empty()) message.name = name_of[message.call_id];
  }
}

// Mistral's templates demand ids of nine letters and digits. The short id depends only on the long
// one, so a call and its result still match, and every turn renders them alike.
void shorten_id(std::string& id) {
  constexpr size_t kLength = 9;
  constexpr std::string_view kDigits = "0123456789abcdefghijklmnopqrstuvwxyz";
  if (id.size() == kLength) return;
  uint64_t hash = std::hash<std::string>()(id);
  for (id.clear(); id.size() < kLength; hash /= kDigits.size())
    id += kDigits[hash % kDigits.size()];
}

void number_call_ids(Messages& messages) {
  std::unordered_map<std::string, std::string> new_id_of;
  int count = 0;
  for (Message& message : messages) {
    for (PastCall& call : message.calls) {
      call.id = new_id_of[call.id] = str("functions.{}:{}", call.name, count++);
    }
    const auto found = new_id_of.find(message.call_id);
    if (message.role == "tool" && found != new_id_of.end()) message.call_id = found->second;
  }
}

void fit_fields(Message& message, const TemplateTraits& traits) {
  const bool thinks = std::ranges::any_of(message.content, &ContentPart::thinking);
  const auto& roles = message.has_images() ? traits.roles_with_images : traits.roles_with_parts;
  if (!roles.contains(message.role) || (thinks && !traits.thinking_parts)) flatten(message);
  if (!traits.reasoning_beside_content && message.reasoning && !message.calls.empty()) {
    const std::string content = std::exchange(text_of(message), "");
    append_paragraph(*message.reasoning, content);
  }
  if (traits.any_call_id) return;
  for (PastCall& call : message.calls) shorten_id(call.id);
  if (message.role == "tool") shorten_id(message.call_id);
}

// Undefined if the field is to be left out.
Value content_value(const Message& message, const TemplateTraits& traits,
                    const AddedTokenFinder& markup) {
  using enum TemplateTraits::Nothing;
  const std::vector<ContentPart>& content = message.content;
  const auto nothing = message.calls.empty() ? Empty : traits.content_beside_calls;
  const auto whole = [&](Text text) -> Value {
    if (traits.string_content) return text;
    return std::vector<Value>{Dict::of({{"type", "text"}, {"text", std::move(text)}})};
  };
  const bool has_images = message.has_images();
  if (content.empty() && nothing != None) return nothing == Empty ? whole(Text()) : Value();
  if (content.empty() ||
      (nothing == None && content.size() == 1 && content[0].text.empty() && !has_images)) {
    return Value::none();
  }
  if (has_images ? !traits.roles_with_images.contains(message.role)
                 : content.size() == 1 && !content[0].thinking) {
    Text text;
    for (const ContentPart& part : content) {
      text.append(part.image ? Text(traits.image_placeholder)
                             : marked_but_for(part.text, markup, traits));
    }
    return whole(std::move(text));
  }
  std::vector<Value> parts;
  for (const ContentPart& part : content) {
    const char* type = part.image ? "image" : part.thinking ? "thinking" : "text";
    Dict dict = Dict::of({{"type", type}});
    if (!part.image) dict.set(type, marked_but_for(part.text, markup, traits));
    parts.emplace_back(std::move(dict));
  }
  return parts;
}

Value arguments_value(const PastCall& call, const TemplateTraits& traits) {
  if (traits.decoded_arguments && call.arguments.is_dict()) return call.arguments;
  Value text = marked_text(arguments_text(call));
  if (!traits.decoded_arguments || traits.text_arguments) return text;
  return Dict::of({{"arguments", text}});
}

Value call_value(const PastCall& call, const TemplateTraits& traits) {
  const Value arguments = arguments_value(call, traits);
  Dict dict;
  if (!call.id.empty()) dict.set("id", marked_text(call.id));
  dict.set("type", "function");
  dict.set("function", Dict::of({{"name", marked_text(call.name)}, {"arguments", arguments}}));
  return dict;
}

Value message_value(const Message& message, const TemplateTraits& traits,
                    const AddedTokenFinder& reply_markup) {
  static const AddedTokenFinder no_markup;
  const bool keeps_markup =
      message.role == "assistant" || message.role == "system" || message.role == "developer";
  const AddedTokenFinder& markup = keeps_markup ? reply_markup : no_markup;
  Dict dict;
  // Some templates build a special token of the role: '<|' + role + '|>'.
  dict.set("role", is_standard_role(message.role) ? Text(message.role) : marked_text(message.role));
  if (Value content = content_value(message, traits, markup); !content.is_undefined()) {
    dict.set("content", std::move(content));
  }
  if (message.reasoning) {
    const Value reasoning = marked_but_for(*message.reasoning, markup, traits);
    for (const char* key : {"reasoning_content", "reasoning", "thinking"}) dict.set(key, reasoning);
  }
  std::vector<Value> calls;
  for (const PastCall& call : message.calls) calls.push_back(call_value(call, traits));
  if (!calls.empty()) dict.set("tool_calls", std::move(calls));
  if (!message.call_id.empty()) dict.set("tool_call_id", marked_text(message.call_id));
  if (!message.name.empty()) dict.set("name", marked_text(message.name));
  for (const auto& [key, value] : message.other_fields) dict.set(key, value);
  return dict;
}

Value completed_tool(const Value& tool) {
  Dict function = Dict::of(tool.dict().find("function")->dict().entries());
  const Value* given = function.find("parameters");
  Dict parameters = given ? Dict::of(given->dict().entries()) : Dict::of({{"type", "object"}});
  if (!parameters.find("properties")) parameters.set("properties", Dict());
  if (!function.find("description")) function.set("description", "");
  function.set("parameters", std::move(parameters));
  Dict completed = Dict::of(tool.dict().entries());
  completed.set("function", std::move(function));
  return completed;
}

}  // namespace

bool is_standard_role(std::string_view role) {
  return role == "system" || role == "developer" || role == "user" || role == "assistant" ||
         role == "tool";
}

TemplateTraits with_plain_turns(TemplateTraits traits) {
  traits.late_system = traits.repeated_user = traits.repeated_assistant = false;
  traits.empty_assistant = traits.assistant_first = false;
  traits.no_user = traits.no_user_with_tools = false;
  traits.calls = false;
  traits.roles_with_parts.clear();
  return traits;
}

Dict adapt(Conversation conversation, const TemplateTraits& traits,
           const AddedTokenFinder& reply_markup) {
  Messages& messages = conversation.messages;
  if (!traits.tools && !conversation.tools.empty())
    describe_tools_in_system_message(conversation, traits);
  if (!traits.tools_as_variable && !conversation.tools.empty()) {
    give_tools_to_system_message(conversation);
  }
  place_system_messages(messages, traits);
  if (!traits.empty_assistant) drop_empty_answers(messages);
  if (!traits.calls) write_tool_use_as_text(messages, traits);
  if (!traits.unanswered_calls) write_unanswered_calls_as_text(messages, traits);
  supply_user_message(messages,
                      !(conversation.tools.empty() ? traits.no_user : traits.no_user_with_tools),
                      !traits.assistant_first);
  if (!traits.parallel_calls) {
    separate_calls(messages);
    require_images_in_order(messages);
  }
  if (!traits.nameless_results) name_results(messages);
  if (traits.numbered_call_ids) number_call_ids(messages);
  if (!traits.shown_calls) {
    for (Message& message : messages) write_calls_as_text(message, traits);
  }
  merge(messages, [&](const Message& previous, const Message& message) {
    if (message.role == "assistant") {
      return !traits.repeated_assistant && previous.role == "assistant" && previous.calls.empty() &&
             message.calls.empty();
    }
    return message.role == "user" && ((previous.role == "user" && !traits.repeated_user) ||
                                      (previous.role == "tool" && !traits.user_after_result));
  });

  std::vector<Value> values;
  for (Message& message : messages) {
    fit_fields(message, traits);
    values.push_back(message_value(message, traits, reply_markup));
  }
  std::vector<Value>& tools = conversation.tools;
  if (!traits.bare_tools) std::ranges::transform(tools, tools.begin(), completed_tool);
  return Dict::of({{"messages", std::move(values)},
                   {"tools", tools.empty() && traits.no_tools_as_none ? Value::none() : tools},
                   {"add_generation_prompt", conversation.add_generation_prompt}});
}

}  // namespace lanner
