#pragma once

#include <string>

#include "program/program.h"

namespace lanner {

// The program for people to read: its caches, then one op a line.
std::string print_program(const Program& program);

}  // namespace lanner
