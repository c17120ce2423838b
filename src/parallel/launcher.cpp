#include "parallel/launcher.h"

#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <sstream>
#include <utility>

#include "base/error.h"

namespace lanner {
namespace {

constexpr int kStartMilliseconds = 60'000, kStopMilliseconds = 3000;
constexpr size_t kMaxQuotedBytes = 600;

// Prints a variable a line, then an empty line. `read` fails if its input ends with no line.
constexpr const char* kStandIn = R"(env -0 | tr '\n\0' ' \n' && echo && read -r line)";

// The ranks use shared memory, and open no network. The user's own settings win.
constexpr const char* kSettings[] = {
    "OMPI_MCA_pml=ob1",
    "OMPI_MCA_btl=^tcp,openib,ofi,uct,usnic,smcuda",
    "OMPI_MCA_coll=^ucc,hcoll",
    "OMPI_MCA_osc=^ucx",
    "OMPI_MCA_plm_rsh_agent=false",  // never used, but Open MPI 4 insists that it exists
    "HF_HUB_OFFLINE=1",              // rank 0 has done any downloading
};

std::vector<char*> pointers_to(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// A rank's own error, or else mpirun's report without its rules and line breaks.
std::string gist_of(const std::string& output) {
  constexpr std::string_view kError = "error: ";
  std::istringstream lines(output);
  std::string gist;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(kError)) return line.substr(kError.size());
    if (line.empty() || line.starts_with("----") || line.starts_with("warning: ")) continue;
    gist += (gist.empty() ? "" : " ") + line;
  }
  return gist.empty() ? "mpirun has ended" : gist.substr(0, kMaxQuotedBytes);
}

// A script that runs this process's command line. The words go in the environment, since mpirun
// would take a prompt such as ":" for its own syntax.
std::string same_command(std::vector<std::string>& environment) {
  std::string script = "exec";
  std::ifstream file("/proc/self/cmdline");
  std::string word;
  for (int i = 0; std::getline(file, word, '\0'); ++i) {
    if (i == 0) word = std::filesystem::read_symlink("/proc/self/exe");
    environment.push_back(str("LANNER_WORD_{}={}", i, word));
    script += str(" \"$LANNER_WORD_{}\"", i);
  }
  return script;
}

}  // namespace

bool was_launched_by_rank_0() { return std::getenv("LANNER_WORD_0") != nullptr; }

Launcher::Launcher(const MpiInstallation& mpi, int ranks) {
  std::vector<std::string> command = {mpi.mpirun}, environment;
  const auto append = [&](const std::vector<std::string>& words) {
    command.insert(command.end(), words.begin(), words.end());
  };
  append({"--allow-run-as-root", "--bind-to", "none", "--host", str("localhost:{}", ranks)});
  append({"-n", "1", "/bin/sh", "-c", kStandIn, ":"});
  append({"-n", std::to_string(ranks - 1), "/bin/sh", "-c", same_command(environment)});

  for (char** entry = environ; *entry; ++entry) environment.emplace_back(*entry);
  if (!std::getenv("LANNER_MPI")) environment.push_back("LANNER_MPI=" + mpi.prefix.string());
  for (const std::string setting : kSettings) {
    if (!std::getenv(setting.substr(0, setting.find('=')).c_str())) environment.push_back(setting);
  }
  try {
    spawn(command, std::move(environment));
    adopt_environment();
  } catch (...) {
    stop();
    throw;
  }
}

void Launcher::spawn(const std::vector<std::string>& command,
                     std::vector<std::string> environment) {
  int ends[2];
  messages_ = memfd_create("mpirun", MFD_CLOEXEC);
  if (messages_ < 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
    fail("cannot start mpirun: {}", std::strerror(errno));
  }
  stand_in_ = ends[0];
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, ends[1], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, messages_, STDERR_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);  // Ctrl-C is for this process alone
  pid_t started = 0;
  const int error = posix_spawn(&started, command[0].c_str(), &files, &attributes,
                                pointers_to(command).data(), pointers_to(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  close(ends[1]);
  if (error != 0) fail("cannot start {}: {}", command[0], std::strerror(error));
  mpirun_ = started;
}

void Launcher::adopt_environment() {
  std::string received;
  while (!received.ends_with("\n\n")) {
    pollfd readable{.fd = stand_in_, .events = POLLIN};
    const int ready = poll(&readable, 1, kStartMilliseconds);
    if (ready < 0) continue;
    if (ready == 0) fail("mpirun started no rank in {} s", kStartMilliseconds / 1000);
    char piece[4096];
    const ssize_t bytes = read(stand_in_, piece, sizeof piece);
    if (bytes <= 0) {
      ends_within(kStopMilliseconds);
      fail("cannot start the ranks: {}", last_words().value_or("mpirun does not answer"));
    }
    received.append(piece, bytes);
  }
  std::istringstream entries(received);
  for (std::string entry; std::getline(entries, entry);) {
    const size_t equals = entry.find('=');
    for (const char* family : {"OMPI_", "OPAL_", "ORTE_", "PMIX_", "PRTE_"}) {
      if (!entry.starts_with(family) || equals == std::string::npos) continue;
      setenv(entry.substr(0, equals).c_str(), entry.c_str() + equals + 1, 1);
    }
  }
  if (!find_mpi_place()) fail("mpirun gave no rank to this process; lanner needs Open MPI's");
}

bool Launcher::ends_within(int milliseconds) {
  constexpr int kPause = 2;
  for (; mpirun_ != 0 && waitpid(mpirun_, nullptr, WNOHANG) == 0; milliseconds -= kPause) {
    if (milliseconds <= 0) return false;
    usleep(kPause * 1000);
  }
  mpirun_ = 0;
  return true;
}

std::optional<std::string> Launcher::last_words() {
  if (!ends_within(0)) return std::nullopt;
  std::string output(1 << 16, '\0');
  output.resize(std::max<ssize_t>(pread(messages_, output.data(), output.size(), 0), 0));
  return gist_of(output);
}

void Launcher::release() { send(stand_in_, "\n", 1, MSG_NOSIGNAL); }

void Launcher::stop() {
  if (stand_in_ >= 0) shutdown(stand_in_, SHUT_WR);
  for (const int signal : {SIGTERM, SIGKILL}) {
    if (!ends_within(kStopMilliseconds)) kill(mpirun_, signal);
  }
  ends_within(kStopMilliseconds);
  for (int* file : {&stand_in_, &messages_}) {
    if (*file >= 0) close(std::exchange(*file, -1));
  }
}

}  // namespace lanner
