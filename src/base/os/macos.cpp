// What macOS does in its own way. The rest is in posix.cpp.

#include <crt_externs.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <mach-o/dyld.h>
#include <mach/mach.h>
#include <malloc/malloc.h>
#include <pthread.h>
#include <sys/event.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/sysctl.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <numeric>

#include "base/error.h"
#include "base/os/machine.h"
#include "base/os/memory.h"
#include "base/os/posix.h"
#include "base/os/process.h"
#include "base/os/shared_library.h"
#include "base/os/socket.h"

// A Mac gives a thread 512 KiB of stack, and the limits on nesting assume 8 MiB. std::thread has no
// way to ask for more, so its calls from this program or library, and no others, arrive here.
extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* given, void* (*run)(void*),
                              void* argument) {
  static const auto create =
      reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"));
  if (given) return create(thread, given, run, argument);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 8 << 20);
  const int error = create(thread, &attributes, run, argument);
  pthread_attr_destroy(&attributes);
  return error;
}

namespace lanner {
namespace {

// 0 if this Mac has no such setting.
int32_t system_number(const std::string& name) {
  int32_t number = 0;
  size_t bytes = sizeof number;
  return sysctlbyname(name.c_str(), &number, &bytes, nullptr, 0) == 0 ? number : 0;
}

std::string system_text(const std::string& name) {
  char text[256] = "";
  size_t bytes = sizeof text - 1;
  return sysctlbyname(name.c_str(), text, &bytes, nullptr, 0) == 0 ? text : "";
}

}  // namespace

// An efficiency core takes several times as long over a task, and the others would wait for it.
int usable_cores() {
  int cores = 0;
  for (int level = 0; level < system_number("hw.nperflevels"); ++level) {
    if (system_text(str("hw.perflevel{}.name", level)) == "Efficiency") continue;
    cores += system_number(str("hw.perflevel{}.physicalcpu", level));
  }
  return cores > 0 ? cores : std::max(system_number("hw.physicalcpu"), 1);
}

std::vector<int> allowed_cpus() {
  std::vector<int> all(system_number("hw.logicalcpu"));
  std::iota(all.begin(), all.end(), 0);
  return all;
}

// A thread cannot name its cores. It can only say how much its work matters.
void ask_for_full_speed() { pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0); }

// All but what Activity Monitor calls used. The GPU's buffers are among the wired pages.
int64_t free_memory_bytes() {
  static const host_t host = mach_host_self();
  vm_statistics64_data_t pages{};
  mach_msg_type_number_t words = HOST_VM_INFO64_COUNT;
  host_statistics64(host, HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages), &words);
  const int64_t used = int64_t{pages.internal_page_count} - pages.purgeable_count +
                       pages.wire_count + pages.compressor_page_count;
  return std::max<int64_t>(physical_memory_bytes() - used * sysconf(_SC_PAGESIZE), 0);
}

std::optional<int64_t> address_space_left_bytes() { return std::nullopt; }

std::string processor_name() { return system_text("machdep.cpu.brand_string"); }
bool has_arm_dot_product() { return true; }  // as all of Apple's processors do
bool has_nvidia_driver() { return false; }

std::filesystem::path program_path() {
  char path[PATH_MAX] = "";
  uint32_t bytes = sizeof path;
  _NSGetExecutablePath(path, &bytes);
  std::error_code ignored;
  return std::filesystem::canonical(path, ignored);
}

std::vector<std::string> program_arguments() {
  char** words = *_NSGetArgv();
  return {words + 1, words + *_NSGetArgc()};
}

char** environment_entries() { return *_NSGetEnviron(); }

timespec modification_time(const struct stat& status) { return status.st_mtimespec; }
timespec change_time(const struct stat& status) { return status.st_ctimespec; }

int open_file_with_no_name() {
  std::string name = std::filesystem::temp_directory_path() / "lanner-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor >= 0) unlink(name.c_str());
  return descriptor;
}

// lanner's own copy of MoltenVK, and then Homebrew's or the Vulkan SDK's.
std::vector<std::string> vulkan_library_names() {
  return {"@rpath/libMoltenVK.dylib", "/opt/homebrew/lib/libMoltenVK.dylib",
          "/usr/local/lib/libMoltenVK.dylib"};
}

void ask_for_huge_pages(std::byte* /*data*/, size_t /*bytes*/) {}

void find_resident_pages(std::byte* data, size_t bytes, unsigned char* pages) {
  mincore(data, bytes, reinterpret_cast<char*>(pages));
}

void share_heaps_if_address_space_is_limited() {}
void return_large_blocks_at_once() {}
void trim_heaps() { malloc_zone_pressure_relief(nullptr, 0); }

bool has_finished_sending(SocketHandle socket) {
  struct kevent event{};
  EV_SET(&event, socket, EVFILT_READ, EV_ADD, 0, 0, nullptr);
  const timespec no_wait{};
  const int queue = kqueue();
  const bool ended = kevent(queue, &event, 1, &event, 1, &no_wait) > 0 && (event.flags & EV_EOF);
  close(queue);
  return ended;
}

int64_t undelivered_bytes(SocketHandle socket) {
  int bytes = 0;
  socklen_t size = sizeof bytes;
  const int descriptor = static_cast<int>(socket);
  return getsockopt(descriptor, SOL_SOCKET, SO_NWRITE, &bytes, &size) == 0 ? bytes : 0;
}

}  // namespace lanner
