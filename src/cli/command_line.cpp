#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <new>

#include "base/log.h"
#include "base/option_name.h"
#include "cli/options.h"
#include "cli/output.h"

namespace lanner {
namespace {

constexpr const char* kOverview =
    R"(MODEL is a Hugging Face id (owner/name, or owner/name:Q4_K_M), a folder or a GGUF file.

Examples:
  lanner run HuggingFaceTB/SmolLM2-135M-Instruct
  lanner serve model.gguf --port 8000
  lanner run --help)";

void add_option(CLI::App& app, const Option& option, std::set<std::string>& given) {
  const bool optional = option.name.starts_with('[');
  const std::string name = optional ? option.name.substr(1, option.name.size() - 2) : option.name;
  const auto set = [&option, &given, name](const std::string& word) {
    given.insert(name);
    try {
      read_word(option.value, name, word);
    } catch (const InvalidRequest& error) {
      throw CLI::ValidationError(error.what());
    }
  };
  if (!is_named(option) && option.value.repeats) {
    const auto set_each = [set](const std::vector<std::string>& words) {
      std::ranges::for_each(words, set);
    };
    app.add_option_function<std::vector<std::string>>(name, set_each, option.help)->type_name("");
  } else if (!is_named(option)) {
    app.add_option_function<std::string>(name, set, option.help)
        ->type_name("")
        ->required(!optional);
  } else if (option.value.type == FieldType::Flag) {
    app.add_flag_callback(name, [set] { set(""); }, option.help)->group(option.group);
  } else {
    // `set` runs for each use. Were it a list, CLI11 would take the brackets off `--stop [INST]`.
    app.add_option_function<std::string>(name, set, option.help)
        ->trigger_on_parse()
        ->type_name(option.placeholder)
        ->default_str(option.value.shown_default)
        ->group(option.group);
  }
}

void add_command(CLI::App& app, Command& command) {
  CLI::App& subcommand = *app.add_subcommand(command.name, command.summary)->group("COMMANDS");
  std::string examples = "Examples:";
  for (const std::string& example : command.examples) examples += "\n  " + example;
  subcommand.footer(examples);
  for (const Option& option : command.options) add_option(subcommand, option, command.given);
}

// Sets the options of the command that the arguments name, and returns it; or prints the help or
// the version that they ask for, and returns null.
Command* parse_command_line(const Commands& commands, int argc, char** argv) {
  CLI::App app("Runs language models, on a terminal or as a server.", "lanner");
  app.allow_windows_style_options(false);  // or there, /models/a.gguf would be an option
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

Option log_level_option() {
  const std::vector<std::string> names = {"info", "warning", "error", "off"};  // as in LogLevel
  const auto read = [names](const RequestField& name) {
    set_log_level(LogLevel(std::ranges::find(names, name.string()) - names.begin()));
  };
  return choice_option("--log-level", "LEVEL", "Leave out log lines below this", names,
                       {FieldType::String, read, names[0]});
}

int report(const char* message, int status) {
  print(str("error: {}\n", message), stderr);
  return status;
}

}  // namespace

int run_command_line(int argc, char** argv, std::unique_ptr<Command> (&serve_command)()) {
  const FlagSpelling spelling;
  try {
    Commands commands;
    for (const auto make :
         {run_command, serve_command, embed_command, bench_command, eval_command, tokenize_command,
          quantize_command, inspect_command, pull_command, list_command, rm_command, ps_command,
          devices_command, doctor_command}) {
      commands.emplace_back(make())->options.push_back(log_level_option());
    }
    commands.push_back(completion_command(commands));
    if (Command* command = parse_command_line(commands, argc, argv)) command->run();
    return 0;
  } catch (const UsageError& error) {
    return report(error.what(), 2);
  } catch (const std::bad_alloc&) {
    return report("out of memory; try a smaller model, --quantize or a lower --context", 1);
  } catch (const std::exception& error) {
    return report(error.what(), 1);
  }
}

}  // namespace lanner
