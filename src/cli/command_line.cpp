#include <CLI/CLI.hpp>

#include "cli/command.h"

namespace lanner {
namespace {

constexpr const char* kOverview =
    R"(MODEL is a Hugging Face id (owner/name, or owner/name:Q4_K_M), a folder or a GGUF file.

Examples:
  lanner run HuggingFaceTB/SmolLM2-135M-Instruct
  lanner serve model.gguf --port 8000
  lanner run --help)";

void add_option(CLI::App& app, const Option& option) {
  const auto set = [&option](const std::string& value) {
    try {
      option.set(value);
    } catch (const UsageError& error) {
      throw CLI::ValidationError(option.name, error.what());
    }
  };
  if (!option.is_named()) {
    const bool optional = option.name.starts_with('[');
    const std::string name = optional ? option.name.substr(1, option.name.size() - 2) : option.name;
    app.add_option_function<std::string>(name, set, option.help)
        ->type_name("")
        ->required(!optional);
  } else if (option.value.empty()) {
    app.add_flag_callback(option.name, [set] { set(""); }, option.help)->group(option.group);
  } else {
    // One call for each use: as a list, CLI11 would take the brackets off `--stop [INST]`.
    app.add_option_function<std::string>(option.name, set, option.help)
        ->trigger_on_parse()
        ->type_name(option.value)
        ->group(option.group);
  }
}

void add_command(CLI::App& app, const Command& command) {
  CLI::App& subcommand = *app.add_subcommand(command.name, command.summary)->group("COMMANDS");
  std::string examples = "Examples:";
  for (const std::string& example : command.examples) examples += "\n  " + example;
  subcommand.footer(examples);
  for (const Option& option : command.options) add_option(subcommand, option);
}

}  // namespace

Command* parse_command_line(const Commands& commands, int argc, char** argv) {
  CLI::App app("Runs language models, on a terminal or as a server.", "lanner");
  app.get_formatter()->enable_footer_formatting(false);
  app.get_formatter()->enable_description_formatting(false);
  app.set_help_flag("-h,--help", "Show this help");
  app.set_version_flag("--version", "lanner " LANNER_VERSION, "Show the version");
  app.require_subcommand(0, 1);
  app.footer(kOverview);
  for (const auto& command : commands) add_command(app, *command);

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return nullptr;
  } catch (const CLI::ParseError& error) {
    const std::vector<CLI::App*> named = app.get_subcommands();
    if (named.empty()) fail<UsageError>("'{}' is not a command; see `lanner --help`", argv[1]);
    fail<UsageError>("{}; see `lanner {} --help`", error.what(), named[0]->get_name());
  }
  for (const auto& command : commands) {
    if (app.got_subcommand(command->name)) return command.get();
  }
  fail<UsageError>("no command was given\n\n{}", app.help());
}

}  // namespace lanner
