// This folder's interfaces on Windows 10. Text is UTF-8 on our side of each call.

// clang-format off
#include <winsock2.h>  // before windows.h, which else brings an older one
#include <windows.h>
// clang-format on

#include <aclapi.h>
#include <fcntl.h>
#include <io.h>
#include <malloc.h>
#include <psapi.h>
#include <sddl.h>
#include <timeapi.h>
#include <tlhelp32.h>

#include <algorithm>
#include <bit>
#include <clocale>
#include <cstdlib>
#include <ctime>
#include <memory>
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

namespace lanner {
namespace {

namespace fs = std::filesystem;

constexpr size_t kPageBytes = 4096, kMostBytesAtOnce = 1 << 30;
constexpr int64_t kMaxOutputBytes = 64 << 10;
constexpr DWORD kMaxPathUnits = 32768;
constexpr DWORD kShareAll = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
constexpr const char* kSharedMemoryVariable = "LANNER_SHARED_MEMORY";
constexpr wchar_t kCtrlD = 4, kCtrlZ = 26;

#ifdef _MSC_VER
// Microsoft's std::filesystem reads a char string in the locale's code page, or else the process's.
// The command's manifest makes that UTF-8, but a program that loads the library may have none.
[[maybe_unused]] const bool has_utf8_paths =
    GetACP() == CP_UTF8 || std::setlocale(LC_CTYPE, ".UTF-8");
#endif

using OwnedHandle = std::unique_ptr<void, decltype(&CloseHandle)>;
using LocalMemory = std::unique_ptr<void, decltype(&LocalFree)>;

// Bytes or units that stand for no character become U+FFFD.
std::wstring widen(std::string_view text) {
  std::wstring wide(text.size(), 0);
  const int size = static_cast<int>(text.size());
  wide.resize(MultiByteToWideChar(CP_UTF8, 0, text.data(), size, wide.data(), size));
  return wide;
}

std::string narrow(std::wstring_view wide) {
  std::string text(3 * wide.size(), 0);
  text.resize(WideCharToMultiByte(CP_UTF8, 0, wide.data(), static_cast<int>(wide.size()),
                                  text.data(), static_cast<int>(text.size()), nullptr, nullptr));
  return text;
}

// In the C library's words where it has any, so that messages are the same on every system.
std::error_code error_from(DWORD number) {
  const std::error_code own(static_cast<int>(number), std::system_category());
  const std::error_condition common = own.default_error_condition();
  const bool has_words = common.category() == std::generic_category() &&
                         common != std::errc::invalid_argument && number != ERROR_SHARING_VIOLATION;
  return has_words ? std::error_code(common.value(), std::generic_category()) : own;
}

std::string last_error_text() { return error_from(GetLastError()).message(); }

void require(bool succeeded) {
  if (!succeeded) throw std::system_error(error_from(GetLastError()));
}

// A handle has only 32 bits that matter, so the headers keep it as they would a descriptor.
HANDLE handle_of(int64_t number) { return LongToHandle(static_cast<LONG>(number)); }

HANDLE handle_of(std::FILE* stream) {
  const int descriptor = _fileno(stream);
  return descriptor < 0 ? INVALID_HANDLE_VALUE : handle_of(_get_osfhandle(descriptor));
}

// The last flag lets it open a folder.
HANDLE open_path(const fs::path& path, DWORD access, DWORD creation, DWORD flags = 0) {
  return CreateFileW(path.c_str(), access, kShareAll, nullptr, creation,
                     flags | FILE_FLAG_BACKUP_SEMANTICS, nullptr);
}

bool can_open(const fs::path& path, DWORD access) {
  const HANDLE file = open_path(path, access, OPEN_EXISTING);
  return file != INVALID_HANDLE_VALUE && CloseHandle(file);
}

OVERLAPPED place_at(uint64_t offset) {
  OVERLAPPED place{};
  place.Offset = static_cast<DWORD>(offset);
  place.OffsetHigh = static_cast<DWORD>(offset >> 32);
  return place;
}

FileStatus::Time unix_time_of(LARGE_INTEGER ticks_since_1601) {
  constexpr int64_t kTicksInASecond = 10'000'000, kSecondsTo1970 = 11'644'473'600;
  return {ticks_since_1601.QuadPart / kTicksInASecond - kSecondsTo1970,
          ticks_since_1601.QuadPart % kTicksInASecond * 100};
}

// A TOKEN_USER, and what it points to.
struct CurrentUser {
  CurrentUser() {
    HANDLE token = nullptr;
    require(OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &token));
    const OwnedHandle owner(token, CloseHandle);
    DWORD bytes = 0;
    require(GetTokenInformation(token, TokenUser, this, sizeof *this, &bytes));
  }

  TOKEN_USER token_user{};
  std::byte identifier[SECURITY_MAX_SID_SIZE]{};
};

fs::path path_of_module(HMODULE module) {
  std::wstring path(kMaxPathUnits, 0);
  path.resize(GetModuleFileNameW(module, path.data(), kMaxPathUnits));
  return path;
}

// The processors of each physical core, as bits of its group of 64. An affinity mask counts only
// on a machine with one group, since it cannot span them.
std::vector<GROUP_AFFINITY> allowed_cores() {
  DWORD bytes = 0;
  GetLogicalProcessorInformationEx(RelationProcessorCore, nullptr, &bytes);
  std::vector<std::byte> records(bytes);
  const auto record_at = [&](size_t at) {
    return reinterpret_cast<SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX*>(records.data() + at);
  };
  if (!GetLogicalProcessorInformationEx(RelationProcessorCore, record_at(0), &bytes)) return {};
  DWORD_PTR allowed = 0, all = 0;
  if (GetActiveProcessorGroupCount() > 1 ||
      !GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all)) {
    allowed = ~DWORD_PTR{0};
  }
  std::vector<GROUP_AFFINITY> cores;
  for (size_t at = 0; at < bytes; at += record_at(at)->Size) {
    GROUP_AFFINITY core = record_at(at)->Processor.GroupMask[0];
    core.Mask &= allowed;
    if (core.Mask != 0) cores.push_back(core);
  }
  return cores;
}

MEMORYSTATUSEX memory_status() {
  MEMORYSTATUSEX status{.dwLength = sizeof status};
  GlobalMemoryStatusEx(&status);
  return status;
}

// Windows ends every process in it when this one ends.
HANDLE job_for_children() {
  static const HANDLE job = [] {
    const HANDLE made = CreateJobObjectW(nullptr, nullptr);
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits{};
    limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
    SetInformationJobObject(made, JobObjectExtendedLimitInformation, &limits, sizeof limits);
    return made;
  }();
  return job;
}

// This process's environment after `first`, with a NUL after each entry.
std::wstring environment_after(std::initializer_list<std::string> first) {
  std::wstring block;
  for (const std::string& entry : first) block += widen(entry) + L'\0';
  const std::unique_ptr<wchar_t, decltype(&FreeEnvironmentStringsW)> entries(
      GetEnvironmentStringsW(), FreeEnvironmentStringsW);
  for (const wchar_t* entry = entries.get(); *entry; entry += wcslen(entry) + 1) {
    block.append(entry) += L'\0';
  }
  return block;
}

// Whether a key that makes a character is waiting, as the rest of a paste would be.
bool has_typed_ahead(HANDLE console) {
  INPUT_RECORD events[16];
  DWORD count = 0;
  return PeekConsoleInputW(console, events, std::size(events), &count) &&
         std::any_of(events, events + count, [](const INPUT_RECORD& event) {
           return event.EventType == KEY_EVENT && event.Event.KeyEvent.bKeyDown &&
                  event.Event.KeyEvent.uChar.UnicodeChar != 0;
         });
}

}  // namespace

// Files.

// Without FILE_FLAG_OVERLAPPED, the reads of several threads would take turns.
int open_to_read(const fs::path& path) {
  const HANDLE file = open_path(path, GENERIC_READ, OPEN_EXISTING, FILE_FLAG_OVERLAPPED);
  require(file != INVALID_HANDLE_VALUE);
  return HandleToLong(file);
}

int open_to_append(const fs::path& path) {
  const HANDLE file = open_path(path, GENERIC_WRITE | FILE_READ_ATTRIBUTES, OPEN_ALWAYS);
  require(file != INVALID_HANDLE_VALUE);
  return HandleToLong(file);
}

void close_file(int descriptor) { CloseHandle(handle_of(descriptor)); }

FileStatus status_of(int descriptor) {
  const HANDLE file = handle_of(descriptor);
  if (GetFileType(file) != FILE_TYPE_DISK) return {.is_regular = false};
  BY_HANDLE_FILE_INFORMATION facts{};
  FILE_BASIC_INFO times{};
  require(GetFileInformationByHandle(file, &facts) &&
          GetFileInformationByHandleEx(file, FileBasicInfo, &times, sizeof times));
  return {.is_regular = !(facts.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY),
          .size = int64_t{facts.nFileSizeHigh} << 32 | facts.nFileSizeLow,
          .modified = unix_time_of(times.LastWriteTime),
          .changed = unix_time_of(times.ChangeTime),
          .number = uint64_t{facts.nFileIndexHigh} << 32 | facts.nFileIndexLow};
}

std::optional<FileStatus> status_of(const fs::path& path) {
  const HANDLE file = open_path(path, FILE_READ_ATTRIBUTES, OPEN_EXISTING);
  if (file == INVALID_HANDLE_VALUE) return std::nullopt;
  const OwnedHandle owner(file, CloseHandle);
  return status_of(static_cast<int>(HandleToLong(file)));
}

// A link to nowhere gives an empty path.
std::optional<fs::path> link_target(const fs::path& path) {
  const OwnedHandle link(
      open_path(path, FILE_READ_ATTRIBUTES, OPEN_EXISTING, FILE_FLAG_OPEN_REPARSE_POINT),
      CloseHandle);
  FILE_ATTRIBUTE_TAG_INFO facts{};
  if (!GetFileInformationByHandleEx(link.get(), FileAttributeTagInfo, &facts, sizeof facts) ||
      !(facts.FileAttributes & FILE_ATTRIBUTE_REPARSE_POINT) ||
      !IsReparseTagNameSurrogate(facts.ReparseTag)) {
    return std::nullopt;
  }
  const OwnedHandle file(open_path(path, FILE_READ_ATTRIBUTES, OPEN_EXISTING), CloseHandle);
  std::wstring target(kMaxPathUnits, 0);
  target.resize(GetFinalPathNameByHandleW(file.get(), target.data(), kMaxPathUnits, 0));
  return target;
}

size_t read_at(int descriptor, int64_t offset, std::span<std::byte> out) {
  const HANDLE file = handle_of(descriptor);
  const OwnedHandle finished(CreateEventW(nullptr, true, false, nullptr), CloseHandle);
  require(finished != nullptr);
  OVERLAPPED place = place_at(offset);
  place.hEvent = finished.get();
  auto bytes = static_cast<DWORD>(std::min(out.size(), kMostBytesAtOnce));
  const bool began =
      ReadFile(file, out.data(), bytes, nullptr, &place) || GetLastError() == ERROR_IO_PENDING;
  if (began && GetOverlappedResult(file, &place, &bytes, true)) return bytes;
  require(GetLastError() == ERROR_HANDLE_EOF);
  return 0;
}

size_t write_at_end(int descriptor, std::span<const std::byte> bytes) {
  OVERLAPPED end = place_at(UINT64_MAX);
  auto count = static_cast<DWORD>(std::min(bytes.size(), kMostBytesAtOnce));
  require(WriteFile(handle_of(descriptor), bytes.data(), count, &count, &end));
  return count;
}

void empty_file(int descriptor) {
  const HANDLE file = handle_of(descriptor);
  require(SetFilePointerEx(file, {}, nullptr, FILE_BEGIN) && SetEndOfFile(file));
}

void flush_file(int descriptor) { require(FlushFileBuffers(handle_of(descriptor))); }

void rename_file(const fs::path& from, const fs::path& to) {
  require(MoveFileExW(from.c_str(), to.c_str(), MOVEFILE_REPLACE_EXISTING));
}

// Nobody else can read a locked byte, so ours lies past the end of any file. In a file that is only
// a lock, it is the first, which is the one that huggingface_hub takes.
bool lock_file(int descriptor, const fs::path& path, bool wait) {
  OVERLAPPED place = place_at(path.extension() == ".lock" ? 0 : uint64_t{1} << 62);
  const DWORD flags = LOCKFILE_EXCLUSIVE_LOCK | (wait ? 0 : LOCKFILE_FAIL_IMMEDIATELY);
  return LockFileEx(handle_of(descriptor), flags, 0, 1, 0, &place) ||
         GetLastError() != ERROR_LOCK_VIOLATION;
}

void make_private(const fs::path& path) try {
  wchar_t* user = nullptr;
  require(ConvertSidToStringSidW(CurrentUser().token_user.User.Sid, &user));
  const LocalMemory users_owner(user, LocalFree);
  // It inherits nothing, gives this user everything, and passes that on to what is made in it.
  const std::wstring rule = L"D:P(A;OICI;FA;;;" + std::wstring(user) + L")";
  PSECURITY_DESCRIPTOR rights = nullptr;
  require(ConvertStringSecurityDescriptorToSecurityDescriptorW(rule.c_str(), SDDL_REVISION_1,
                                                               &rights, nullptr));
  const LocalMemory rights_owner(rights, LocalFree);
  require(SetFileSecurityW(path.c_str(), DACL_SECURITY_INFORMATION, rights));
} catch (const std::system_error& error) {
  throw fs::filesystem_error("cannot make it private", path, error.code());
}

bool is_private_folder(const fs::path& path) {
  ACL* rules = nullptr;
  PSECURITY_DESCRIPTOR rights = nullptr;
  const DWORD error = GetNamedSecurityInfoW(path.c_str(), SE_FILE_OBJECT, DACL_SECURITY_INFORMATION,
                                            nullptr, nullptr, &rules, nullptr, &rights);
  const LocalMemory owner(rights, LocalFree);
  if (error != ERROR_SUCCESS || !rules) return false;
  const CurrentUser user;
  ACCESS_ALLOWED_ACE* rule = nullptr;
  for (DWORD i = 0; GetAce(rules, i, reinterpret_cast<void**>(&rule)); ++i) {
    if (rule->Header.AceType == ACCESS_ALLOWED_ACE_TYPE &&
        !EqualSid(&rule->SidStart, user.token_user.User.Sid) &&
        !IsWellKnownSid(&rule->SidStart, WinLocalSystemSid)) {
      return false;
    }
  }
  return true;
}

bool can_read(const fs::path& path) { return can_open(path, GENERIC_READ); }
bool can_write(const fs::path& path) { return can_open(path, FILE_WRITE_DATA); }

// The machine and its memory.

int usable_cores() { return std::max(static_cast<int>(allowed_cores().size()), 1); }

std::vector<int> allowed_cpus() {
  std::vector<int> cpus;
  for (const GROUP_AFFINITY& core : allowed_cores()) {
    for (uint64_t bits = core.Mask; bits != 0; bits &= bits - 1) {
      cpus.push_back(64 * core.Group + std::countr_zero(bits));
    }
  }
  return cpus;
}

// Or Windows moves it to the efficiency cores whenever its window is not in front, and makes each
// short wait last 15 ms.
void ask_for_full_speed() {
  [[maybe_unused]] static const MMRESULT once = timeBeginPeriod(1);
  // THREAD_POWER_THROTTLING_STATE, which MinGW lacks: we decide the speed, and want no throttling.
  ULONG state[] = {/*version=*/1, /*ours=*/1, /*throttled=*/0};
  SetThreadInformation(GetCurrentThread(), ThreadPowerThrottling, state, sizeof state);
}

int64_t free_memory_bytes() { return static_cast<int64_t>(memory_status().ullAvailPhys); }
int64_t physical_memory_bytes() { return static_cast<int64_t>(memory_status().ullTotalPhys); }
std::optional<int64_t> address_space_left_bytes() { return std::nullopt; }

std::string machine_name() {
  wchar_t name[256];
  DWORD size = std::size(name);
  return GetComputerNameExW(ComputerNameDnsHostname, name, &size) ? narrow({name, size}) : "";
}

std::string processor_name() {
  wchar_t name[256];
  DWORD bytes = sizeof name;
  if (RegGetValueW(HKEY_LOCAL_MACHINE, LR"(HARDWARE\DESCRIPTION\System\CentralProcessor\0)",
                   L"ProcessorNameString", RRF_RT_REG_SZ, nullptr, name, &bytes) != ERROR_SUCCESS) {
    return "CPU";
  }
  const std::string padded = narrow(name);
  return padded.substr(0, padded.find_last_not_of(' ') + 1);
}

bool has_arm_dot_product() { return false; }

bool has_nvidia_driver() {
  wchar_t folder[MAX_PATH];
  return GetSystemDirectoryW(folder, MAX_PATH) != 0 &&
         can_read(fs::path(folder) / nvidia_driver_library_name());
}

std::string certificate_authorities_file() { return ""; }

// Windows takes a page only when it is touched, but its page file must have room for them all.
VirtualMemory::VirtualMemory(int64_t bytes)
    : mapped_bytes_(std::max<int64_t>(bytes, 1)),
      mapping_(VirtualAlloc(nullptr, mapped_bytes_, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE)),
      data_(static_cast<std::byte*>(mapping_)) {
  if (!mapping_) fail("cannot reserve {} bytes of memory: {}", bytes, last_error_text());
}

VirtualMemory::~VirtualMemory() { VirtualFree(mapping_, 0, MEM_RELEASE); }

// Asking about each page of a large model would be slow. Memory is touched in long runs, so one
// page stands for its neighbours.
int64_t VirtualMemory::untouched_bytes() const {
  constexpr size_t kStepBytes = 64 * kPageBytes;
  std::vector<PSAPI_WORKING_SET_EX_INFORMATION> pages(mapped_bytes_ / kStepBytes);
  for (size_t i = 0; i < pages.size(); ++i) pages[i].VirtualAddress = data_ + i * kStepBytes;
  QueryWorkingSetEx(GetCurrentProcess(), pages.data(),
                    static_cast<DWORD>(std::span(pages).size_bytes()));
  return int64_t{kStepBytes} *
         std::ranges::count_if(pages, [](auto& page) { return !page.VirtualAttributes.Valid; });
}

void share_heaps_if_address_space_is_limited() {}
void return_large_blocks_at_once() {}  // Windows always does
void trim_heaps() { _heapmin(); }

std::string format_time(const std::string& pattern, int64_t unix_seconds, TimeZone zone) {
  std::wstring wide = widen(pattern);
  constexpr std::wstring_view kConversions = L"aAbBcCdDeFgGhHIjmMnprRStTuUVwWxXyYzZ%";
  for (size_t at = 0; (at = wide.find(L'%', at)) != wide.npos; ++at) {
    if (wide[++at] == L'-') wide[at++] = L'#';  // how Windows asks for no leading zero
    if (kConversions.find(wide[at]) == kConversions.npos) return "";  // it would end the process
  }
  std::tm parts{};
  wchar_t text[256];
  const bool is_time = (zone == TimeZone::Utc ? _gmtime64_s(&parts, &unix_seconds)
                                              : _localtime64_s(&parts, &unix_seconds)) == 0;
  const size_t size = is_time ? std::wcsftime(text, std::size(text), wide.c_str(), &parts) : 0;
  return narrow({text, size});
}

// This process.

int64_t process_id() { return GetCurrentProcessId(); }

// It is looked up once, since a ChildProcess cannot outlive its parent.
int64_t parent_process_id() {
  static const int64_t parent = []() -> int64_t {
    const OwnedHandle list(CreateToolhelp32Snapshot(TH32CS_SNAPPROCESS, 0), CloseHandle);
    PROCESSENTRY32W entry{.dwSize = sizeof entry};
    for (BOOL found = Process32FirstW(list.get(), &entry); found;
         found = Process32NextW(list.get(), &entry)) {
      if (entry.th32ProcessID == GetCurrentProcessId()) return entry.th32ParentProcessID;
    }
    return 0;
  }();
  return parent;
}

fs::path program_path() { return path_of_module(nullptr); }

fs::path code_path() {
  HMODULE module = nullptr;
  GetModuleHandleExW(
      GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
      reinterpret_cast<const wchar_t*>(&code_path), &module);
  return path_of_module(module);
}

bool has_environment_variable(const char* name) {
  return GetEnvironmentVariableW(widen(name).c_str(), nullptr, 0) != 0;
}

std::string environment_variable(const char* name) {
  const std::wstring key = widen(name);
  std::wstring value(GetEnvironmentVariableW(key.c_str(), nullptr, 0), 0);
  value.resize(
      GetEnvironmentVariableW(key.c_str(), value.data(), static_cast<DWORD>(value.size())));
  return narrow(value);
}

void set_environment_variable(const char* name, const std::string& value) {
  _wputenv_s(widen(name).c_str(), widen(value).c_str());
}

void set_environment_default(const char* name, const std::string& value) {
  if (!has_environment_variable(name)) set_environment_variable(name, value);
}

fs::path home_folder() { return widen(environment_variable("USERPROFILE")); }

int allow_open_files(int wanted) { return wanted; }

void count_stop_signals(std::atomic<int>& count) {
  static std::atomic<std::atomic<int>*> target;
  target = &count;
  const auto note = [](DWORD event) -> BOOL {
    ++*target;
    // If the window is closing, the process ends once this returns, or else after a few seconds.
    if (event != CTRL_C_EVENT && event != CTRL_BREAK_EVENT) Sleep(INFINITE);
    return true;
  };
  SetConsoleCtrlHandler(note, true);
}

void catch_interrupts(std::atomic<bool>& caught) {
  static std::atomic<std::atomic<bool>*> target;
  target = &caught;
  const auto note = [](DWORD event) -> BOOL { return event == CTRL_C_EVENT && (*target = true); };
  SetConsoleCtrlHandler(note, true);
}

void notice_continuing(std::atomic<bool>& /*continued*/) {}

// Never from the current folder, where a download may have left a library of that name.
SharedLibrary::SharedLibrary(std::string name, Symbols /*symbols*/)
    : name_(std::move(name)),
      handle_(LoadLibraryExW(widen(name_).c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS)) {
  if (!handle_) fail("cannot load {}: {}", name_, last_error_text());
}

void* SharedLibrary::address_of(const char* symbol) const {
  const FARPROC address = GetProcAddress(static_cast<HMODULE>(handle_), symbol);
  if (!address) fail("{} lacks {}", name_, symbol);
  return reinterpret_cast<void*>(address);
}

std::vector<std::string> vulkan_library_names() { return {"vulkan-1.dll"}; }
std::string nvidia_driver_library_name() { return "nvcuda.dll"; }

// Other processes.

SharedMemory::SharedMemory(size_t bytes, Source source) : bytes_(bytes) {
  SECURITY_ATTRIBUTES inherited{.nLength = sizeof inherited, .bInheritHandle = true};
  descriptor_ = source == Source::FromParent
                    ? std::atoi(environment_variable(kSharedMemoryVariable).c_str())
                    : HandleToLong(CreateFileMappingW(
                          INVALID_HANDLE_VALUE, &inherited, PAGE_READWRITE,
                          static_cast<DWORD>(bytes >> 32), static_cast<DWORD>(bytes), nullptr));
  data_ =
      static_cast<std::byte*>(MapViewOfFile(handle_of(descriptor_), FILE_MAP_WRITE, 0, 0, bytes_));
  if (data_) return;
  const std::string reason = last_error_text();
  close_file(descriptor_);
  fail("cannot share {} bytes of memory: {}", bytes, reason);
}

SharedMemory::~SharedMemory() {
  UnmapViewOfFile(data_);
  close_file(descriptor_);
}

ChildProcess::ChildProcess(const SharedMemory& memory, const std::string& variable) try {
  static std::atomic<int> children = 0;
  const fs::path log = fs::temp_directory_path() / str("lanner-{}-{}", process_id(), ++children);
  OwnedHandle output(
      open_path(log, GENERIC_READ | FILE_APPEND_DATA, CREATE_ALWAYS, FILE_FLAG_DELETE_ON_CLOSE),
      CloseHandle);
  require(output.get() != INVALID_HANDLE_VALUE &&
          SetHandleInformation(output.get(), HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT));

  // It inherits these two and no others, such as a server's socket.
  HANDLE inherited[] = {output.get(), handle_of(memory.descriptor_)};
  SIZE_T bytes = 0;
  InitializeProcThreadAttributeList(nullptr, 1, 0, &bytes);
  std::vector<std::byte> list(bytes);
  STARTUPINFOEXW start{
      .StartupInfo = {.cb = sizeof start,
                      .dwFlags = STARTF_USESTDHANDLES,
                      .hStdOutput = output.get(),
                      .hStdError = output.get()},
      .lpAttributeList = reinterpret_cast<LPPROC_THREAD_ATTRIBUTE_LIST>(list.data())};
  require(InitializeProcThreadAttributeList(start.lpAttributeList, 1, 0, &bytes) &&
          UpdateProcThreadAttribute(start.lpAttributeList, 0, PROC_THREAD_ATTRIBUTE_HANDLE_LIST,
                                    inherited, sizeof inherited, nullptr, nullptr));

  std::wstring command = GetCommandLineW();
  std::wstring environment =
      environment_after({variable, str("{}={}", kSharedMemoryVariable, memory.descriptor_)});
  PROCESS_INFORMATION child{};
  require(CreateProcessW(program_path().c_str(), command.data(), nullptr, nullptr, true,
                         DETACHED_PROCESS | CREATE_SUSPENDED | CREATE_UNICODE_ENVIRONMENT |
                             EXTENDED_STARTUPINFO_PRESENT,
                         environment.data(), nullptr, &start.StartupInfo, &child));
  DeleteProcThreadAttributeList(start.lpAttributeList);
  AssignProcessToJobObject(job_for_children(), child.hProcess);
  ResumeThread(child.hThread);
  CloseHandle(child.hThread);
  id_ = HandleToLong(child.hProcess);
  output_ = HandleToLong(output.release());
} catch (const std::system_error& error) {
  fail("cannot start {}: {}", program_path().string(), error.code().message());
}

ChildProcess::~ChildProcess() {
  kill();
  CloseHandle(handle_of(id_));
  close_file(output_);
}

void ChildProcess::reap(bool wait) {
  DWORD status = 0;
  if (WaitForSingleObject(handle_of(id_), wait ? INFINITE : 0) == WAIT_OBJECT_0 &&
      GetExitCodeProcess(handle_of(id_), &status)) {
    ending_ = status < 256 ? str("status {}", status) : str("exception {:#x}", status);
  }
}

std::optional<std::string> ChildProcess::ending() {
  reap(/*wait=*/false);
  return ending_;
}

std::string ChildProcess::output() const {
  const int64_t first = std::max<int64_t>(status_of(output_).size - kMaxOutputBytes, 0);
  std::string text(kMaxOutputBytes, '\0');
  text.resize(read_at(output_, first, std::as_writable_bytes(std::span(text))));
  return text;
}

void ChildProcess::kill() {
  if (!ending()) TerminateProcess(handle_of(id_), 1);
  reap(/*wait=*/true);
}

// The console.

// _isatty would say yes to NUL as well.
bool is_terminal(std::FILE* stream) {
  DWORD mode = 0;
  return GetConsoleMode(handle_of(stream), &mode);
}

int terminal_columns(std::FILE* stream) {
  CONSOLE_SCREEN_BUFFER_INFO screen{};
  if (!GetConsoleScreenBufferInfo(handle_of(stream), &screen)) return 80;
  return screen.srWindow.Right - screen.srWindow.Left + 1;
}

// A console gets UTF-16, so that its code page, which other programs share, can stay as it is.
std::error_code write_unbuffered(std::FILE* stream, std::string_view text) {
  std::fflush(stream);  // here even stderr has a buffer, which would put lines out of order
  const HANDLE out = handle_of(stream);
  DWORD written = 0;
  if (DWORD mode = 0; GetConsoleMode(out, &mode)) {
    SetConsoleMode(out, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING);  // for colours and progress
    const std::wstring wide = widen(text);
    for (std::wstring_view rest = wide; !rest.empty(); rest.remove_prefix(written)) {
      if (!WriteConsoleW(out, rest.data(), static_cast<DWORD>(rest.size()), &written, nullptr)) {
        return error_from(GetLastError());
      }
    }
    return {};
  }
  for (; !text.empty(); text.remove_prefix(written)) {
    const auto bytes = static_cast<DWORD>(std::min(text.size(), kMostBytesAtOnce));
    if (!WriteFile(out, text.data(), bytes, &written, nullptr)) return error_from(GetLastError());
  }
  return {};
}

// Windows cannot wait on a pipe without reading it.
InputState wait_for_input(std::chrono::milliseconds patience) {
  const HANDLE input = handle_of(stdin);
  const DWORD type = GetFileType(input);
  if (type == FILE_TYPE_UNKNOWN) return InputState::Absent;
  const auto deadline = std::chrono::steady_clock::now() + patience;
  DWORD waiting = 0;
  while (type == FILE_TYPE_PIPE && PeekNamedPipe(input, nullptr, 0, nullptr, &waiting, nullptr) &&
         waiting == 0) {
    if (std::chrono::steady_clock::now() >= deadline) return InputState::Silent;
    Sleep(10);
  }
  return InputState::Ready;
}

std::string_view empty_input_name() { return "NUL"; }
void read_input_as_bytes() { _setmode(_fileno(stdin), _O_BINARY); }

std::optional<std::string> read_terminal_lines() {
  const HANDLE console = handle_of(stdin);
  std::wstring lines, line(32768, 0);
  do {
    CONSOLE_READCONSOLE_CONTROL keys{.nLength = sizeof keys, .dwCtrlWakeupMask = 1 << kCtrlD};
    DWORD count = 0;
    SetLastError(ERROR_SUCCESS);
    const BOOL read =
        ReadConsoleW(console, line.data(), static_cast<DWORD>(line.size()), &count, &keys);
    if (GetLastError() == ERROR_OPERATION_ABORTED || (read && count == 0)) return "";
    if (!read || line[0] == kCtrlD || line[0] == kCtrlZ) return std::nullopt;
    lines.append(line, 0, count);
  } while (!lines.ends_with(L'\n') || has_typed_ahead(console));
  std::erase_if(lines, [](wchar_t c) { return c == L'\r' || c == kCtrlD; });
  return narrow(lines);
}

void use_utf8_locale() {}  // nothing here asks the C library about characters

std::function<void()> save_terminal_modes() {
  return [] {};  // and nothing changes those of its input
}

// Sockets.

// Windows' default does just that. Its SO_REUSEADDR would let two servers share a port.
void allow_quick_rebinding(SocketHandle /*listener*/) {}

std::error_code take_socket_error() {
  const int number = WSAGetLastError();
  WSASetLastError(0);
  switch (number) {
    case WSAEADDRINUSE: return make_error_code(std::errc::address_in_use);
    case WSAEADDRNOTAVAIL: return make_error_code(std::errc::address_not_available);
    case WSAEACCES: return make_error_code(std::errc::permission_denied);
    default: return {number, std::system_category()};
  }
}

int64_t undelivered_bytes(SocketHandle /*socket*/) { return 0; }

bool has_finished_sending(SocketHandle socket) {
  WSAPOLLFD watched{.fd = static_cast<SOCKET>(socket), .events = POLLRDNORM};
  return WSAPoll(&watched, 1, 0) > 0 && (watched.revents & (POLLHUP | POLLERR));
}

void finish_sending(SocketHandle socket) { shutdown(static_cast<SOCKET>(socket), SD_SEND); }

void hang_up(SocketHandle socket) {
  shutdown(static_cast<SOCKET>(socket), SD_BOTH);
  CancelIoEx(handle_of(socket), nullptr);  // a shutdown alone wakes no thread that waits
}

}  // namespace lanner
