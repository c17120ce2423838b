#include "cli/chat/terminal_chat.h"

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <utility>

#include "api/request/chat.h"
#include "api/request/images.h"
#include "base/ascii.h"
#include "base/base64.h"
#include "base/json.h"
#include "base/os/process.h"
#include "cli/answer.h"
#include "cli/chat/saved_chat.h"
#include "cli/input.h"
#include "cli/options.h"
#include "cli/output.h"
#include "engine/run/prompt_length.h"

namespace lanner {
namespace {

constexpr const char* kHelp = R"(Ctrl-C stops an answer. End a line with \ to go on to another.
/image FILE       shows an image with your next message
/system TEXT      sets the system message; with no TEXT, removes it
/set NAME VALUE   changes a setting; with no VALUE, undoes that; alone, lists them
/save FILE        writes the conversation and its settings
/load FILE        goes on from a saved conversation
/clear            forgets the conversation
/exit             leaves, as Ctrl-D does)";

std::atomic<bool> interrupted = false;

// The first word, and the rest.
std::pair<std::string, std::string> split_first_word(std::string_view text) {
  const size_t end = std::min(text.find_first_of(" \t\n"), text.size());
  return {std::string(text.substr(0, end)), std::string(without_outer_spaces(text.substr(end)))};
}

// A path such as /usr/bin, or a comment in code, is a message.
bool is_command(const std::string& word) {
  return word.starts_with('/') && word.find_first_of("/*.", 1) == word.npos;
}

// A terminal quotes or escapes the path of a file that is dropped on it.
std::string typed_path(std::string path) {
  if (path.empty()) fail("give a file's name after the command");
  if (std::error_code ignored; std::filesystem::exists(path, ignored)) return path;
  if (path.size() > 2 && (path[0] == '\'' || path[0] == '"') && path.back() == path[0]) {
    path = path.substr(1, path.size() - 2);
  } else if (std::filesystem::path::preferred_separator != '\\') {
    for (size_t at = 0; (at = path.find('\\', at)) != path.npos; ++at) path.erase(at, 1);
  }
  if (path == "-") return "./-";  // and not the terminal's own input
  return path.starts_with("~/") ? (home_folder() / path.substr(2)).string() : path;
}

bool is_chat_setting(const FieldSpec& field) {
  return field.group == FieldGroup::Sampling || field.name == "max_tokens" ||
         field.name == "min_tokens" || field.name == "stop" || field.name.starts_with("reasoning_");
}

std::string chat_setting_names() {
  std::string names;
  for (const FieldSpec& field : request_fields()) {
    if (is_chat_setting(field)) names.append(names.empty() ? "" : ", ") += field.name;
  }
  return names;
}

const FieldSpec& chat_setting(std::string_view name) {
  const auto fields = request_fields();
  const auto found = std::ranges::find(fields, name, &FieldSpec::name);
  if (found != fields.end() && is_chat_setting(*found)) return *found;
  fail("there is no setting {:.40}; there are {}", name, chat_setting_names());
}

// The images come first, as their templates' makers advise.
Json user_message(Json image_parts, const std::string& text) {
  if (image_parts.empty()) return {{"role", "user"}, {"content", text}};
  if (!text.empty()) image_parts.push_back(text_part(text));
  return {{"role", "user"}, {"content", std::move(image_parts)}};
}

// The chat of the messages from `first` on. Their images are still inside it.
Json chat_from(const SavedChat& saved, size_t first, const ChatOpening& opening) {
  Json body = saved.settings;
  if (!opening.reasoning_effort.empty()) body.emplace("reasoning_effort", opening.reasoning_effort);
  Json& messages = body["messages"] = Json::array();
  if (saved.system) messages.push_back({{"role", "system"}, {"content", *saved.system}});
  for (size_t i = first; i < saved.messages.size(); ++i) messages.push_back(saved.messages[i]);
  return chat_of_chat_completion(RequestField(body));
}

class TerminalChat {
 public:
  TerminalChat(Engine& engine, const ChatOpening& opening)
      : engine_(engine), opening_(opening), saved_{.system = opening.system} {
    for (const ImageFile& image : opening.images) attach(image);
  }

  void obey(const std::string& command, const std::string& argument) {
    if (command == "/help" || command == "/?") return print_note(kHelp);
    if (command == "/clear") return clear();
    if (command == "/set") return set(argument);
    if (command == "/image") return attach(read_image(typed_path(argument)));
    if (command == "/system") return set_system(argument);
    if (command == "/save") return save(typed_path(argument));
    if (command == "/load") return load(typed_path(argument));
    fail("there is no command {:.40}; /help lists them. To send it, begin with a space", command);
  }

  void take_turn(const std::string& message) {
    Request request = with_settings(saved_.settings);
    if (opening_.raw) {
      answer(single_turn(engine_, {.request = std::move(request), .raw = true}, message), 0);
      return;
    }
    // The conversation changes only once there is an answer.
    SavedChat next = saved_;
    next.messages.push_back(user_message(attached_, message));
    size_t first = first_shown_;
    const int dropped = make_room(next, first, request.max_tokens);
    request.chat = std::make_shared<const Json>(chat_from(next, first, opening_));
    take_images(request, engine_.text(), {});

    const Choice reply = answer(std::move(request), dropped);
    if (reply.reason == FinishReason::Cancelled && reply.text.empty()) return;
    next.messages.push_back({{"role", "assistant"}, {"content", reply.text}});
    if (!reply.reasoning.empty()) next.messages.back()["reasoning_content"] = reply.reasoning;
    saved_ = std::move(next);
    first_shown_ = first;
    attached_.clear();
  }

 private:
  void require_conversation() const {
    if (opening_.raw) fail("that needs a conversation, and here each line is a raw prompt");
  }

  void clear() {
    saved_.messages.clear();
    attached_.clear();
    first_shown_ = 0;
    print_note("the conversation is forgotten");
  }

  void attach(const ImageFile& image) {
    require_conversation();
    if (!engine_.text().why_no_images.empty()) throw Error(engine_.text().why_no_images);
    const ImageSize size = image.decode().size;  // so that damage is reported now, by its name
    const std::string url = str("data:{};base64,{}", image.media_type(), to_base64(image.bytes()));
    attached_.push_back({{"type", "image_url"}, {"image_url", {{"url", url}}}});
    print_note(
        str("{} ({}x{}) goes with your next message", image.name(), size.width, size.height));
  }

  void set_system(const std::string& text) {
    require_conversation();
    saved_.system = text.empty() ? std::nullopt : std::optional(text);
    print_note(text.empty() ? "the system message is removed" : "the system message is set");
  }

  void set(const std::string& argument) {
    auto [name, word] = split_first_word(argument);
    if (name == "parameter") std::tie(name, word) = split_first_word(word);  // as Ollama spells it
    if (name == "system") return set_system(word);
    if (name.empty()) {
      return print_note(
          str("changed: {}\nsettings: {}", dump_json(saved_.settings), chat_setting_names()));
    }
    std::ranges::replace(name, '-', '_');
    const FieldSpec& field = chat_setting(name);
    Json settings = saved_.settings;
    settings.erase(name);
    if (!word.empty()) {
      const auto keep = [&](const RequestField& value) { settings[field.name] = value.json(); };
      read_word({field.type, keep}, name, word);
    }
    with_settings(settings);
    saved_.settings = std::move(settings);
    print_note(str("{} is {}", name, word.empty() ? "as it was at the start" : word));
  }

  void save(const std::string& path) const {
    require_conversation();
    save_chat(saved_, path);
    print_note(str("saved {} messages in {}", saved_.messages.size(), path));
  }

  void load(const std::string& path) {
    require_conversation();
    SavedChat loaded = load_chat(path);
    with_settings(loaded.settings);
    if (!loaded.messages.empty()) prompt_tokens(loaded, 0);  // refuses what no turn could use
    saved_ = std::move(loaded);
    first_shown_ = 0;
    print_note(str("loaded {} messages from {}", saved_.messages.size(), path));
  }

  // Throws if a setting is unknown or out of range.
  Request with_settings(const Json& settings) const {
    Request request = opening_.request;
    for (const auto& [name, value] : settings.items()) {
      chat_setting(name).read(RequestField(value, name), request);
    }
    new_chat(RequestField(settings));
    return request;
  }

  int64_t prompt_tokens(const SavedChat& chat, size_t first) const {
    return std::ssize(encode_with_images(chat_from(chat, first, opening_), engine_.text(), {}));
  }

  // Moves `first` past the oldest turns if the answer would have too little room, and returns how
  // many. It then frees half the context, since every drop makes the whole prompt run again.
  int make_room(const SavedChat& chat, size_t& first, std::optional<int> max_tokens) const {
    const int context = engine_.context();
    const int room = std::min(max_tokens.value_or(context), context / 4);
    if (prompt_tokens(chat, first) + room <= context) return 0;
    int dropped = 0;
    for (size_t i = first + 1; i < chat.messages.size(); ++i) {
      if (chat.messages[i]["role"] != "user") continue;
      first = i;
      ++dropped;
      if (prompt_tokens(chat, first) <= context / 2) break;
    }
    return dropped;
  }

  Choice answer(Request request, int dropped_turns) {
    Stream stream = engine_.submit(std::move(request));
    if (dropped_turns > 0) {
      print_note(str("dropped the oldest {} to fit the context of {} tokens",
                     dropped_turns == 1 ? "turn" : str("{} turns", dropped_turns),
                     engine_.context()));
    }
    interrupted = false;
    Choice reply = print_answer(stream, interrupted);
    if (reply.reason == FinishReason::Length) print_note("the answer was cut at the token limit");
    print_speed(stream.usage());
    return reply;
  }

  Engine& engine_;
  const ChatOpening& opening_;
  SavedChat saved_;
  size_t first_shown_ = 0;  // the messages before it no longer fit, but are still saved
  Json attached_ = Json::array();
};

// Reports the error of a step, after which the chat can go on.
template <class Recoverable, class Step>
void report_errors(const Step& step) {
  try {
    step();
  } catch (const Recoverable& error) {
    print(str("error: {}\n", printable(error.what())), stderr);
  }
  print("\n", stderr);
}

}  // namespace

Request single_turn(const Engine& engine, const ChatOpening& opening, const std::string& message) {
  Request request = opening.request;
  if (opening.raw) {
    request.prompt =
        encode_prompt(engine.text().tokenizer, message, engine.context(), {.add_special = true});
  } else {
    SavedChat chat{.system = opening.system};
    chat.messages.push_back(
        user_message(Json::array_t(opening.images.size(), {{"type", "image"}}), message));
    request.chat = std::make_shared<const Json>(chat_from(chat, 0, opening));
  }
  take_images(request, engine.text(), {.attached = opening.images});
  return request;
}

void chat_on_terminal(Engine& engine, LineEditor& editor, const ChatOpening& opening) {
  catch_interrupts(interrupted);
  TerminalChat chat(engine, opening);
  print_note("Type a message. /help lists the commands, and Ctrl-D leaves.");
  while (const std::optional<std::string> message = editor.read()) {
    const std::pair<std::string, std::string> words = split_first_word(*message);
    if (words.first == "/exit" || words.first == "/quit" || words.first == "/bye") return;
    if (is_command(words.first)) {
      report_errors<Error>([&] { chat.obey(words.first, words.second); });
    } else if (!message->empty()) {
      report_errors<InvalidRequest>([&] { chat.take_turn(*message); });
    }
  }
}

}  // namespace lanner
