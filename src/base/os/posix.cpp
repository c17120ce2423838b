// What Linux and macOS do in the same way.

#include "base/os/posix.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <langinfo.h>
#include <poll.h>
#include <pwd.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <clocale>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/os/calendar.h"
#include "base/os/child_process.h"
#include "base/os/console.h"
#include "base/os/machine.h"
#include "base/os/memory.h"
#include "base/os/open_file.h"
#include "base/os/privacy.h"
#include "base/os/process.h"
#include "base/os/shared_library.h"
#include "base/os/socket.h"
#include "base/sizes.h"

namespace lanner {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr size_t kMostBytesAtOnce = 1 << 30;  // macOS refuses 2 GiB
constexpr int kInheritedDescriptor = 3;       // where a child finds the shared memory
constexpr off_t kMaxOutputBytes = 64 << 10;

// Repeats a call that a signal cut short, and throws if it fails.
template <class Call>
auto succeed(const Call& call) {
  while (true) {
    const auto result = call();
    if (result >= 0) return result;
    if (errno != EINTR) throw std::system_error(errno, std::generic_category());
  }
}

FileStatus file_status(const struct stat& status) {
  const timespec modified = modification_time(status), changed = change_time(status);
  return {S_ISREG(status.st_mode),
          status.st_size,
          {modified.tv_sec, modified.tv_nsec},
          {changed.tv_sec, changed.tv_nsec},
          status.st_ino};
}

// Its descriptor is above those that a child is given, so that setting those cannot close it.
int open_unnamed_file() {
  const int first = open_file_with_no_name();
  const int moved = first < 0 ? -1 : fcntl(first, F_DUPFD_CLOEXEC, kInheritedDescriptor + 1);
  const int error = errno;
  if (first >= 0) close(first);
  if (moved < 0) fail("cannot make a file in memory: {}", std::strerror(error));
  return moved;
}

void handle_signal(int number, int flags, void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = flags;
  sigaction(number, &action, nullptr);
}

}  // namespace

int open_to_read(const std::filesystem::path& path) {
  return succeed([&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); });
}

int open_to_append(const std::filesystem::path& path) {
  return succeed(
      [&] { return open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666); });
}

void close_file(int descriptor) { close(descriptor); }

FileStatus status_of(int descriptor) {
  struct stat status{};
  succeed([&] { return fstat(descriptor, &status); });
  return file_status(status);
}

std::optional<FileStatus> status_of(const std::filesystem::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return std::nullopt;
  return file_status(status);
}

std::optional<std::filesystem::path> link_target(const std::filesystem::path& path) {
  if (!std::filesystem::is_symlink(path)) return std::nullopt;
  return std::filesystem::read_symlink(path);
}

size_t read_at(int descriptor, int64_t offset, std::span<std::byte> out) {
  const size_t bytes = std::min(out.size(), kMostBytesAtOnce);
  return succeed([&] { return pread(descriptor, out.data(), bytes, offset); });
}

size_t write_at_end(int descriptor, std::span<const std::byte> bytes) {
  const size_t count = std::min(bytes.size(), kMostBytesAtOnce);
  return succeed([&] { return write(descriptor, bytes.data(), count); });
}

void empty_file(int descriptor) {
  succeed([&] { return ftruncate(descriptor, 0); });
}

void flush_file(int descriptor) {
  succeed([&] { return fsync(descriptor) == 0 || errno == EINVAL ? 0 : -1; });
}

void rename_file(const std::filesystem::path& from, const std::filesystem::path& to) {
  std::filesystem::rename(from, to);
}

bool lock_file(int descriptor, const std::filesystem::path& /*path*/, bool wait) {
  while (flock(descriptor, LOCK_EX | (wait ? 0 : LOCK_NB)) != 0) {
    if (errno != EINTR) return errno != EWOULDBLOCK;
  }
  return true;
}

void make_private(const std::filesystem::path& path) {
  using std::filesystem::perms;
  permissions(path, is_directory(path) ? perms::owner_all : perms::owner_read | perms::owner_write);
}

bool is_private_folder(const std::filesystem::path& path) {
  std::error_code ignored;
  return status(path, ignored).permissions() == std::filesystem::perms::owner_all;
}

VirtualMemory::VirtualMemory(int64_t bytes)
    : mapped_bytes_(bytes + kHugePageBytes),
      mapping_(mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
  if (mapping_ == MAP_FAILED) {
    fail("cannot reserve {} bytes of memory: {}", bytes, std::strerror(errno));
  }
  const auto address = reinterpret_cast<uintptr_t>(mapping_);
  data_ = static_cast<std::byte*>(mapping_) + (round_up(address, kHugePageBytes) - address);
  ask_for_huge_pages(data_, bytes);
}

VirtualMemory::~VirtualMemory() { munmap(mapping_, mapped_bytes_); }

int64_t VirtualMemory::untouched_bytes() const {
  const auto page_bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t pages = (mapped_bytes_ - kHugePageBytes) / page_bytes;
  std::vector<unsigned char> resident(std::min<size_t>(pages, 1 << 16));
  int64_t untouched = 0;
  for (size_t first = 0; first < pages; first += resident.size()) {
    resident.assign(std::min(resident.size(), pages - first), 0);
    find_resident_pages(data_ + first * page_bytes, resident.size() * page_bytes, resident.data());
    untouched += std::ranges::count_if(resident, [](unsigned char bits) { return !(bits & 1); });
  }
  return untouched * static_cast<int64_t>(page_bytes);
}

SharedMemory::SharedMemory(size_t bytes, Source source)
    : descriptor_(source == Source::New ? open_unnamed_file() : kInheritedDescriptor),
      bytes_(bytes) {
  void* address = MAP_FAILED;
  if (source == Source::FromParent || ftruncate(descriptor_, static_cast<off_t>(bytes)) == 0) {
    address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  }
  if (address == MAP_FAILED) {
    const int error = errno;
    close(descriptor_);
    fail("cannot share {} bytes of memory: {}", bytes, std::strerror(error));
  }
  data_ = static_cast<std::byte*>(address);
}

SharedMemory::~SharedMemory() {
  munmap(data_, bytes_);
  close(descriptor_);
}

ChildProcess::ChildProcess(const SharedMemory& memory, const std::string& variable) {
  std::vector<std::string> words = program_arguments();
  words.insert(words.begin(), program_path().string());
  std::vector<char*> command, environment = {const_cast<char*>(variable.c_str())};
  for (std::string& word : words) command.push_back(word.data());
  for (char** entry = environment_entries(); *entry; ++entry) environment.push_back(*entry);
  command.push_back(nullptr);
  environment.push_back(nullptr);

  output_ = open_unnamed_file();
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&files, output_, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, output_, STDERR_FILENO);
  posix_spawn_file_actions_adddup2(&files, memory.descriptor_, kInheritedDescriptor);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t id = 0;
  const int error =
      posix_spawn(&id, command[0], &files, &attributes, command.data(), environment.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) {
    close(output_);
    fail("cannot start {}: {}", words[0], std::strerror(error));
  }
  id_ = id;
}

ChildProcess::~ChildProcess() {
  kill();
  close(output_);
}

void ChildProcess::reap(bool wait) {
  while (!ending_) {
    int status = 0;
    const pid_t found = waitpid(static_cast<pid_t>(id_), &status, wait ? 0 : WNOHANG);
    if (found == 0) return;
    if (found > 0) {
      ending_ = WIFSIGNALED(status) ? str("signal {}", WTERMSIG(status))
                                    : str("status {}", WEXITSTATUS(status));
    } else if (errno != EINTR) {
      ending_ = "an unknown status";  // the process inherited a SIGCHLD that is ignored
    }
  }
}

std::optional<std::string> ChildProcess::ending() {
  reap(/*wait=*/false);
  return ending_;
}

std::string ChildProcess::output() const {
  const off_t first = std::max<off_t>(lseek(output_, 0, SEEK_END) - kMaxOutputBytes, 0);
  std::string text(kMaxOutputBytes, '\0');
  text.resize(std::max<ssize_t>(pread(output_, text.data(), text.size(), first), 0));
  return text;
}

void ChildProcess::kill() {
  if (!ending()) ::kill(static_cast<pid_t>(id_), SIGKILL);
  reap(/*wait=*/true);
}

bool is_terminal(std::FILE* stream) { return isatty(fileno(stream)); }

int terminal_columns(std::FILE* stream) {
  winsize size{};
  return ioctl(fileno(stream), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::error_code write_unbuffered(std::FILE* stream, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(fileno(stream), text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(written);
    } else if (errno != EINTR) {
      return {errno, std::generic_category()};
    }
  }
  return {};
}

InputState wait_for_input(std::chrono::milliseconds patience) {
  pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
  if (poll(&input, 1, static_cast<int>(patience.count())) == 0) return InputState::Silent;
  return input.revents & POLLNVAL ? InputState::Absent : InputState::Ready;
}

std::string_view empty_input_name() { return "/dev/null"; }
void read_input_as_bytes() {}

std::optional<std::string> read_terminal_lines() {
  std::string lines;
  do {
    char line[4096];  // the most that a terminal holds
    const ssize_t count = read(STDIN_FILENO, line, sizeof line);
    if (count < 0 && errno == EINTR) return "";
    if (count <= 0) return std::nullopt;
    lines.append(line, count);
  } while (!lines.ends_with('\n') || wait_for_input({}) == InputState::Ready);
  return lines;
}

void use_utf8_locale() {
  std::setlocale(LC_CTYPE, "");
  for (const char* name : {"C.UTF-8", "UTF-8"}) {  // the second is a Mac's
    if (std::string_view(nl_langinfo(CODESET)) != "UTF-8") std::setlocale(LC_CTYPE, name);
  }
}

std::function<void()> save_terminal_modes() {
  termios modes{};
  if (tcgetattr(STDIN_FILENO, &modes) != 0) return [] {};
  return [modes] {
    // A process in the background would be stopped for setting them.
    if (tcgetpgrp(STDIN_FILENO) == getpgrp()) tcsetattr(STDIN_FILENO, TCSANOW, &modes);
  };
}

int64_t process_id() { return getpid(); }
int64_t parent_process_id() { return getppid(); }

std::filesystem::path code_path() {
  // The name of a program, unlike a library's, is only what it was called by.
  Dl_info code{};
  const bool is_known = dladdr(reinterpret_cast<void*>(&code_path), &code) != 0 && code.dli_fname;
  const std::string_view name = is_known ? code.dli_fname : "";
  return name.find(".so") != name.npos || name.ends_with(".dylib") ? name : program_path();
}

bool has_environment_variable(const char* name) { return std::getenv(name) != nullptr; }

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

void set_environment_variable(const char* name, const std::string& value) {
  setenv(name, value.c_str(), 1);
}

void set_environment_default(const char* name, const std::string& value) {
  setenv(name, value.c_str(), 0);
}

std::filesystem::path home_folder() {
  if (const std::string home = environment_variable("HOME"); !home.empty()) return home;
  const passwd* user = getpwuid(getuid());
  return user ? user->pw_dir : "";
}

bool can_read(const std::filesystem::path& path) { return access(path.c_str(), R_OK) == 0; }
bool can_write(const std::filesystem::path& path) { return access(path.c_str(), W_OK) == 0; }

int allow_open_files(int wanted) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return wanted;
  const rlim_t allowed = std::min<rlim_t>(limit.rlim_max, wanted);
  const rlim_t before = std::exchange(limit.rlim_cur, std::max(limit.rlim_cur, allowed));
  return static_cast<int>(setrlimit(RLIMIT_NOFILE, &limit) == 0 ? allowed : before);
}

void count_stop_signals(std::atomic<int>& count) {
  static std::atomic<std::atomic<int>*> target;
  target = &count;
  for (const int number : {SIGTERM, SIGINT}) {
    handle_signal(number, SA_RESTART, [](int) { ++*target; });
  }
}

void catch_interrupts(std::atomic<bool>& caught) {
  static std::atomic<std::atomic<bool>*> target;
  target = &caught;
  handle_signal(SIGINT, 0, [](int) { *target = true; });
}

void notice_continuing(std::atomic<bool>& continued) {
  static std::atomic<std::atomic<bool>*> target;
  target = &continued;
  handle_signal(SIGCONT, SA_RESTART, [](int) { *target = true; });
}

std::string machine_name() {
  char name[256] = "";
  gethostname(name, sizeof name - 1);
  return name;
}

int64_t physical_memory_bytes() { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

// libcurl's built-in path is that of the machine that built it.
std::string certificate_authorities_file() {
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (can_read(path)) return path;
  }
  return "";
}

std::string format_time(const std::string& pattern, int64_t unix_seconds, TimeZone zone) {
  const std::time_t time = unix_seconds;
  std::tm parts{};
  if (!(zone == TimeZone::Utc ? gmtime_r : localtime_r)(&time, &parts)) return "";
  char text[256];
  return {text, std::strftime(text, sizeof text, pattern.c_str(), &parts)};
}

std::string nvidia_driver_library_name() { return "libcuda.so.1"; }

SharedLibrary::SharedLibrary(std::string name, Symbols symbols)
    : name_(std::move(name)),
      handle_(dlopen(name_.c_str(),
                     RTLD_NOW | (symbols == Symbols::Global ? RTLD_GLOBAL : RTLD_LOCAL))) {
  if (!handle_) fail("{}", dlerror());
}

void* SharedLibrary::address_of(const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  if (!address) fail("{} lacks {}", name_, symbol);
  return address;
}

// cpp-httplib's default, SO_REUSEPORT, would let two servers share a port unnoticed.
void allow_quick_rebinding(SocketHandle listener) {
  const int yes = 1;
  setsockopt(static_cast<int>(listener), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
}

std::error_code take_socket_error() { return {std::exchange(errno, 0), std::generic_category()}; }

void finish_sending(SocketHandle socket) { shutdown(static_cast<int>(socket), SHUT_WR); }
void hang_up(SocketHandle socket) { shutdown(static_cast<int>(socket), SHUT_RDWR); }

}  // namespace lanner
