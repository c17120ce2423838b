#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <vector>

namespace lanner {

// Each fuzzer defines this. An Error is a refusal, which is fine; any other exception is a fault.
void fuzz(std::string_view input);

// The input's parts, which NUL bytes divide. Missing ones are empty, and the last takes the rest.
std::vector<std::string_view> split_input(std::string_view input, size_t count);

// Stops the fuzzer, which saves the input.
void require(bool holds, const char* property);

// A folder of this process's own, removed when it exits.
const std::filesystem::path& scratch_folder();
// Replaces a file in it, or removes the file if `bytes` is empty. The zeros take no space.
void write_scratch(std::string_view name, std::string_view bytes, int64_t trailing_zeros = 0);

}  // namespace lanner
