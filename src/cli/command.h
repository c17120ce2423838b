#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "api/options.h"
#include "base/error.h"

namespace lanner {

// The command line itself is at fault: the exit status is 2.
class UsageError : public Error {
 public:
  using Error::Error;
};

// A command's options are named as they are typed: "--threads"; "MODEL" for an argument, or
// "[TEXT]" for one that may be left out, or repeated if its value `repeats`.
inline bool is_named(const Option& option) { return option.name.starts_with('-'); }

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
  std::set<std::string> given;  // the names of the options that have been set

 protected:
  void add(const std::vector<Option>& more) {
    options.insert(options.end(), more.begin(), more.end());
  }
};

using Commands = std::vector<std::unique_ptr<Command>>;

// Each is defined in the file of its name, but `list` and `rm` in cached_models.cpp.
std::unique_ptr<Command> run_command();
std::unique_ptr<Command> embed_command();
std::unique_ptr<Command> bench_command();
std::unique_ptr<Command> eval_command();
std::unique_ptr<Command> tokenize_command();
std::unique_ptr<Command> quantize_command();
std::unique_ptr<Command> inspect_command();
std::unique_ptr<Command> pull_command();
std::unique_ptr<Command> list_command();
std::unique_ptr<Command> rm_command();
std::unique_ptr<Command> ps_command();
std::unique_ptr<Command> devices_command();
std::unique_ptr<Command> doctor_command();
std::unique_ptr<Command> completion_command(const Commands& commands);

// The whole program. Reports any error on standard error, and returns the exit status. The caller
// supplies `serve`, because the command line does not know the server.
int run_command_line(int argc, char** argv, std::unique_ptr<Command> (&serve_command)());

}  // namespace lanner
