// What Linux does in its own way: /proc, cgroups and glibc's allocator. The rest is in posix.cpp.

#include "base/os/linux.h"

#include <malloc.h>
#include <poll.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/os/machine.h"
#include "base/os/memory.h"
#include "base/os/posix.h"
#include "base/os/process.h"
#include "base/os/shared_library.h"
#include "base/os/socket.h"

namespace lanner {
namespace {

constexpr int kLargeBlockBytes = 1 << 20;
constexpr int kSpareBytesPerHeap = 128 << 10;

std::vector<std::string> read_lines(const std::string& path) {
  std::vector<std::string> lines;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  return lines;
}

std::string first_line(const std::string& path) {
  const std::vector<std::string> lines = read_lines(path);
  return lines.empty() ? "" : lines[0];
}

// Nothing for "max" and -1, which both mean no limit.
std::optional<int64_t> parse_amount(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  int64_t amount = -1;
  std::from_chars(text.data(), text.data() + text.size(), amount);
  return amount >= 0 ? std::optional(amount) : std::nullopt;
}

std::optional<int64_t> read_amount(const std::string& path) {
  return parse_amount(first_line(path));
}

std::optional<int64_t> read_field(const std::string& path, std::string_view key) {
  for (const std::string& line : read_lines(path)) {
    if (line.starts_with(key)) return parse_amount(std::string_view(line).substr(key.size()));
  }
  return std::nullopt;
}

// The folders of this process's cgroup and its ancestors, any of which may set a limit. A
// container sees its own group as the root, so some of them may not exist.
std::vector<std::string> cgroup_folders(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  for (const std::string& line : read_lines(root + "/proc/self/cgroup")) {
    const size_t first = line.find(':'), second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    const bool unified = controllers.empty();
    if (!unified && str(",{},", controllers).find(str(",{},", controller)) == std::string::npos) {
      continue;
    }
    const std::string mount = str("{}/sys/fs/cgroup/{}", root, unified ? "" : controller);
    for (std::string path = line.substr(second + 1); path.starts_with('/');
         path.resize(path.rfind('/'))) {
      folders.push_back(mount + path);
    }
    folders.push_back(mount);
  }
  return folders;
}

// Rounded down: a thread that the quota throttles holds up the others.
std::optional<int64_t> quota_cores(const std::string& folder) {
  std::optional<int64_t> quota = read_amount(folder + "/cpu.cfs_quota_us");
  std::optional<int64_t> period = read_amount(folder + "/cpu.cfs_period_us");
  const std::string both = first_line(folder + "/cpu.max");
  if (const size_t space = both.find(' '); space != std::string::npos) {
    quota = parse_amount(both);
    period = parse_amount(std::string_view(both).substr(space));
  }
  if (!quota || !period || *period == 0) return std::nullopt;
  return *quota / *period;
}

struct MemoryFiles {
  std::string_view limit, usage, stat_prefix;
};

constexpr MemoryFiles kMemoryFiles[] = {
    {"memory.max", "memory.current", ""},
    {"memory.high", "memory.current", ""},
    {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_"},
};

std::optional<int64_t> room_in_cgroup(const std::string& folder, const MemoryFiles& files) {
  const std::optional<int64_t> limit = read_amount(str("{}/{}", folder, files.limit));
  if (!limit) return std::nullopt;
  int64_t used = read_amount(str("{}/{}", folder, files.usage)).value_or(0);
  for (const std::string_view cache : {"active_file", "inactive_file"}) {
    used -= read_field(folder + "/memory.stat", str("{}{} ", files.stat_prefix, cache)).value_or(0);
  }
  return *limit - std::clamp<int64_t>(used, 0, *limit);
}

}  // namespace

int usable_cores(const std::string& root, std::span<const int> allowed_cpus) {
  std::set<std::string> physical;
  for (const int cpu : allowed_cpus) {
    const std::string siblings =
        first_line(str("{}/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", root, cpu));
    physical.insert(siblings.empty() ? std::to_string(cpu) : siblings);
  }
  auto cores = static_cast<int64_t>(physical.size());
  for (const std::string& folder : cgroup_folders(root, "cpu")) {
    cores = std::min(cores, quota_cores(folder).value_or(cores));
  }
  return std::max(static_cast<int>(cores), 1);
}

std::vector<int> allowed_cpus() {
  std::vector<cpu_set_t> mask(8);  // the kernel allows 8192 processors
  const size_t mask_bytes = mask.size() * sizeof(cpu_set_t);
  const bool known = sched_getaffinity(0, mask_bytes, mask.data()) == 0;
  const int64_t count =
      known ? static_cast<int64_t>(mask_bytes) * 8 : sysconf(_SC_NPROCESSORS_ONLN);
  std::vector<int> allowed;
  for (int cpu = 0; cpu < count; ++cpu) {
    if (!known || CPU_ISSET_S(cpu, mask_bytes, mask.data())) allowed.push_back(cpu);
  }
  return allowed;
}

int usable_cores() { return usable_cores("", allowed_cpus()); }

void ask_for_full_speed() {}  // Linux moves busy threads there by itself

int64_t free_memory_bytes(const std::string& root) {
  const std::optional<int64_t> kib = read_field(root + "/proc/meminfo", "MemAvailable:");
  int64_t bytes = kib ? *kib * 1024 : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const std::string& folder : cgroup_folders(root, "memory")) {
    for (const MemoryFiles& files : kMemoryFiles) {
      bytes = std::min(bytes, room_in_cgroup(folder, files).value_or(bytes));
    }
  }
  return bytes;
}

int64_t free_memory_bytes() { return free_memory_bytes(""); }

std::optional<int64_t> address_space_left_bytes() {
  std::optional<int64_t> least;
  for (const auto& [resource, field] :
       {std::pair{RLIMIT_AS, "VmSize:"}, {RLIMIT_DATA, "VmData:"}}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur > INT64_MAX) continue;
    const int64_t used = read_field("/proc/self/status", field).value_or(0) * 1024;
    const int64_t left = std::max<int64_t>(static_cast<int64_t>(limit.rlim_cur) - used, 0);
    least = std::min(left, least.value_or(left));
  }
  return least;
}

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

bool has_arm_dot_product() {
#if defined(__aarch64__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

bool has_nvidia_driver() {
  return access("/dev/nvidiactl", F_OK) == 0 || access("/proc/driver/nvidia", F_OK) == 0;
}

std::filesystem::path program_path() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored);
}

std::vector<std::string> program_arguments() {
  std::ifstream file("/proc/self/cmdline");
  std::vector<std::string> words;
  std::string word;
  std::getline(file, word, '\0');
  while (std::getline(file, word, '\0')) words.push_back(word);
  return words;
}

char** environment_entries() { return environ; }

timespec modification_time(const struct stat& status) { return status.st_mtim; }
timespec change_time(const struct stat& status) { return status.st_ctim; }

int open_file_with_no_name() { return memfd_create("lanner", MFD_CLOEXEC); }

std::vector<std::string> vulkan_library_names() { return {"libvulkan.so.1"}; }

void ask_for_huge_pages(std::byte* data, size_t bytes) { madvise(data, bytes, MADV_HUGEPAGE); }

void find_resident_pages(std::byte* data, size_t bytes, unsigned char* pages) {
  mincore(data, bytes, pages);
}

// glibc has up to eight heaps for each core, and reserves 64 MiB of addresses for each.
void share_heaps_if_address_space_is_limited() {
  if (address_space_left_bytes()) mallopt(M_ARENA_MAX, 1);
}

// Left to itself, glibc raises its thresholds, and each heap keeps the most that it ever held.
void return_large_blocks_at_once() {
  mallopt(M_MXFAST, 0);  // blocks in fast bins keep a thread's heap from shrinking
  mallopt(M_MMAP_THRESHOLD, kLargeBlockBytes);
  mallopt(M_TRIM_THRESHOLD, kSpareBytesPerHeap);  // malloc_trim skips the top of a thread's heap
}

void trim_heaps() { malloc_trim(0); }

bool has_finished_sending(SocketHandle socket) {
  pollfd watched{.fd = static_cast<int>(socket), .events = POLLRDHUP};
  return poll(&watched, 1, 0) > 0;
}

int64_t undelivered_bytes(SocketHandle socket) {
  int bytes = 0;
  return ioctl(static_cast<int>(socket), TIOCOUTQ, &bytes) == 0 ? bytes : 0;
}

}  // namespace lanner
