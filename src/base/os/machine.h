#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

// What this process may really use, which in a container is less than the machine has.

namespace lanner {

// The physical cores in the affinity mask, capped by the cgroup's CPU quota. At least 1.
int usable_cores();
// The numbers of the processors in the affinity mask.
std::vector<int> allowed_cpus();

// Memory that can be taken without swapping, or passing a cgroup's limit or the one below. File
// cache counts as free.
int64_t available_memory_bytes();
int64_t physical_memory_bytes();  // all that the system manages

// What `ulimit -v` and `ulimit -d` still allow, if either is set. Memory counts against these from
// when it is reserved, touched or not, and so do threads' stacks.
std::optional<int64_t> address_space_left_bytes();

std::string machine_name();  // its host name
std::string processor_name();
bool has_arm_dot_product();
bool has_nvidia_driver();

// The cores and the memory, from a copy of /proc and /sys under `root`. `allowed_cpus` is the
// affinity mask.
int usable_cores(const std::string& root, std::span<const int> allowed_cpus);
int64_t available_memory_bytes(const std::string& root);

}  // namespace lanner
