#pragma once

#include <cstdint>
#include <span>
#include <string>

// For tests: two answers of machine.h, from a copy of /proc and /sys under `root`.

namespace lanner {

// `allowed_cpus` is the affinity mask.
int usable_cores(const std::string& root, std::span<const int> allowed_cpus);
int64_t free_memory_bytes(const std::string& root);

}  // namespace lanner
