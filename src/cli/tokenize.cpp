#include "api/request/chat.h"
#include "api/request/images.h"
#include "base/json.h"
#include "cli/input.h"
#include "cli/options.h"
#include "cli/output.h"
#include "engine/load/model_text.h"
#include "hub/hub.h"

namespace lanner {
namespace {

MarkedText render_chat(const ModelText& model, const std::string& path) {
  Json chat = read_json(path);
  if (chat.is_array()) chat = {{"messages", std::move(chat)}};
  try {
    chat = chat_of_chat_completion(RequestField(chat));
    take_images(chat, model, {});
    return model.chat_template.render(chat).text;
  } catch (const InvalidRequest& error) {
    fail("{}: {}", input_name(path), error.what());
  }
}

class Tokenize final : public Command {
 public:
  Tokenize()
      : Command("tokenize", "Print the token ids of a text or a chat request",
                {"lanner tokenize openai-community/gpt2 \"Hello, world\"",
                 "lanner tokenize model.gguf < notes.txt | wc -w",
                 "lanner tokenize model.gguf --chat request.json --json"}) {
    add({
        model_argument(model_),
        {"[TEXT]", "", "By default, piped input, byte for byte", any_text(text_)},
        {"--add-special", "", "Add the BOS and EOS that the model asks for", flag(add_special_)},
        {"--chat", "FILE", "Render a chat request's JSON through the template", text(chat_file_)},
        loading_option("chat_template", options_),
        json_flag(json_),
    });
  }

  void run() override {
    if (text_ && !chat_file_.empty()) fail<UsageError>("give TEXT or --chat, not both");
    if (!text_ && chat_file_.empty() && input_is_terminal()) {
      fail<UsageError>("there is no text: give TEXT or --chat, or pipe some in");
    }
    const ModelText model(ModelFiles(locate_model(model_, Fetch::TextOnly)),
                          options_.chat_template_file);
    const MarkedText input = !chat_file_.empty() ? render_chat(model, chat_file_)
                                                 : MarkedText{text_ ? *text_ : read_piped_bytes()};
    // A template writes its own BOS.
    const std::vector<Token> tokens = model.tokenizer.encode(
        input.text,
        {.add_special = add_special_ && chat_file_.empty(), .from_request = input.from_request});

    if (json_) return print_json({{"tokens", tokens}, {"text", input.text}});
    std::string line;
    for (const Token token : tokens) line += (line.empty() ? "" : " ") + std::to_string(token);
    print(line + '\n');
  }

 private:
  std::string model_, chat_file_;
  EngineOptions options_;
  std::optional<std::string> text_;
  bool add_special_ = false, json_ = false;
};

}  // namespace

std::unique_ptr<Command> tokenize_command() { return std::make_unique<Tokenize>(); }

}  // namespace lanner
