// Renders one job for each line of standard input, and prints a line of JSON for each.
//
//   {"template", "variables"}             plain Jinja
//   {"template", "request"}               a chat, with the tokenizer of the model in argv[1]
//   {"model", "request"}                  a chat, with that model's own template

#include <iostream>

#include "base/json.h"
#include "checkpoint/model_files.h"
#include "text/chat/chat_template.h"
#include "text/jinja/template.h"
#include "text/tokenizer/tokenizer.h"

using namespace lanner;

namespace {

Json describe(const MarkedText& marked) {
  Json spans = Json::array();
  for (const ByteRange& range : marked.from_request) {
    spans.push_back(marked.text.substr(range.begin, range.end - range.begin));
  }
  return {{"text", marked.text}, {"from_request", spans}};
}

Json render_jinja(const Json& job) {
  const auto variables = jinja::Value::from_json(job["variables"], jinja::Origin::Request);

  return describe(jinja::Template(job["template"].get<std::string>()).render(variables.dict()));
}

Json render_chat(const Json& job, const Tokenizer& tokenizer) {
  const ChatTemplate chat =
      job.contains("model")
          ? ChatTemplate::load(ModelFiles(job["model"].get<std::string>()), tokenizer)
          : ChatTemplate::from_source(job["template"], "the test's template", tokenizer);
  const ChatPrompt prompt = chat.render(job["request"]);
  Json result = describe(prompt.text);
  result["generation_prompt"] = prompt.text.text.substr(prompt.messages_end);
  result["tokens"] = tokenizer.encode(prompt.text);
  return result;
}

}  // namespace

int main(int argc, char** argv) {
  std::optional<Tokenizer> tokenizer;
  if (argc > 1) tokenizer = Tokenizer::load(ModelFiles(argv[1]));
  for (std::string line; std::getline(std::cin, line);) {
    Json result;
    try {
      const Json job = parse_json(line, "the job");
      result = tokenizer ? render_chat(job, *tokenizer) : render_jinja(job);
    } catch (const Error& error) {
      result = {{"error", error.what()},
                {"invalid_request", dynamic_cast<const InvalidRequest*>(&error) != nullptr}};
    }
    std::cout << dump_json(result) << std::endl;
  }
}
