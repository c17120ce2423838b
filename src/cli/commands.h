#pragma once

namespace lanner {

// The whole program. Reports any error on standard error, and returns the exit status.
int run_command_line(int argc, char** argv);

}  // namespace lanner
