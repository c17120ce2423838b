#include "cli/commands.h"

int main(int argc, char** argv) { return lanner::run_command_line(argc, argv); }
