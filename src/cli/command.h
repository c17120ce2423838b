#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/error.h"

namespace lanner {

// The command line itself is at fault: the exit status is 2.
class UsageError : public Error {
 public:
  using Error::Error;
};

// Stores one value of an option. Throws UsageError, saying what it expected.
using Setter = std::function<void(const std::string&)>;

struct Option {
  std::string name;   // "--threads"; "MODEL" for an argument, or "[TEXT]" if it may be left out
  std::string value;  // what help calls its value; empty for a flag or an argument
  std::string help;
  Setter set;
  std::vector<std::string> suggestions;  // for shell completion
  std::string group = "OPTIONS";

  bool is_named() const { return name.starts_with('-'); }
};

// One subcommand. Its options point at its members, so it is never copied.
class Command {
 public:
  Command(std::string name, std::string summary, std::vector<std::string> examples)
      : name(std::move(name)), summary(std::move(summary)), examples(std::move(examples)) {}
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;
  virtual ~Command() = default;

  virtual void run() = 0;

  const std::string name, summary;
  const std::vector<std::string> examples;
  std::vector<Option> options;

 protected:
  void add(const std::vector<Option>& more) {
    options.insert(options.end(), more.begin(), more.end());
  }
};

using Commands = std::vector<std::unique_ptr<Command>>;

// Each is defined in the file of its name.
std::unique_ptr<Command> run_command();
std::unique_ptr<Command> serve_command();
std::unique_ptr<Command> embed_command();
std::unique_ptr<Command> bench_command();
std::unique_ptr<Command> eval_command();
std::unique_ptr<Command> tokenize_command();
std::unique_ptr<Command> quantize_command();
std::unique_ptr<Command> inspect_command();
std::unique_ptr<Command> pull_command();
std::unique_ptr<Command> devices_command();
std::unique_ptr<Command> completion_command(const Commands& commands);

// Sets the options of the command that the arguments name, and returns it; or prints the help or
// the version that they ask for, and returns null.
Command* parse_command_line(const Commands& commands, int argc, char** argv);

}  // namespace lanner
