#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <string>

// This process: its identity, environment, rights and signals.

namespace lanner {

int64_t process_id();
int64_t parent_process_id();
std::filesystem::path program_path();
// The library that holds this code, or the program if there is none.
std::filesystem::path code_path();

// Empty if the variable is not set.
std::string environment_variable(const char* name);
bool has_environment_variable(const char* name);  // even an empty one
// These two are not safe while another thread reads the environment.
void set_environment_variable(const char* name, const std::string& value);
void set_environment_default(const char* name, const std::string& value);  // unless it is set

// Empty if the user has none.
std::filesystem::path home_folder();
bool can_read(const std::filesystem::path& path);
bool can_write(const std::filesystem::path& path);

// Raises the limit on open files towards `wanted`, and returns how many of those it allows.
int allow_open_files(int wanted);

// Each of these takes its signals for the rest of the process's life, and keeps the reference.
void count_stop_signals(std::atomic<int>& count);      // Ctrl-C and SIGTERM
void catch_interrupts(std::atomic<bool>& caught);      // Ctrl-C, which also ends a blocked read
void notice_continuing(std::atomic<bool>& continued);  // SIGCONT, where there is one

}  // namespace lanner
