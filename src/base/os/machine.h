#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// What this process may really use, which in a container is less than the machine has.

namespace lanner {

// The physical cores in the affinity mask, capped by the cgroup's CPU quota. A Mac's efficiency
// cores do not count. At least 1.
int usable_cores();
// The numbers of the processors in the affinity mask.
std::vector<int> allowed_cpus();

// Asks the system to keep this thread on fast cores, at their full speed, and to wake it on time.
void ask_for_full_speed();

// Memory that can be taken without swapping, or passing a cgroup's limit. File cache counts as
// free.
int64_t free_memory_bytes();
int64_t physical_memory_bytes();  // all that the system manages

// What `ulimit -v` and `ulimit -d` still allow, if either is set. Memory counts against these from
// when it is reserved, touched or not, and so do threads' stacks.
std::optional<int64_t> address_space_left_bytes();

// The lesser of those two.
inline int64_t available_memory_bytes() {
  return std::min(free_memory_bytes(), address_space_left_bytes().value_or(INT64_MAX));
}

std::string machine_name();  // its host name
std::string processor_name();
bool has_arm_dot_product();
bool has_nvidia_driver();

// The file of authorities that TLS should trust. Empty if libcurl asks the system for them.
std::string certificate_authorities_file();

}  // namespace lanner
