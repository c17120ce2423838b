// Open MPI's binary interface has been the same since version 3: each handle is a pointer, and each
// predefined one is the address of a symbol. So no header is needed.

#include "parallel/mpi.h"

#include <dlfcn.h>

#include <cstdlib>
#include <sstream>
#include <vector>

#include "base/error.h"

namespace lanner {
namespace {

namespace fs = std::filesystem;

constexpr int kThreadSerialized = 2;  // MPI_THREAD_SERIALIZED
constexpr int kPingTag = 1;
constexpr const char* kLibraryName = "libmpi.so.40";

std::optional<fs::path> first_present(const fs::path& prefix,
                                      std::initializer_list<const char*> folders,
                                      const char* name) {
  std::error_code ignored;
  for (const char* folder : folders) {
    if (fs::exists(prefix / folder / name, ignored)) return prefix / folder / name;
  }
  return std::nullopt;
}

std::optional<MpiInstallation> installation_in(const fs::path& prefix) {
  // On Debian, the plain name may be MPICH's.
  std::optional<fs::path> mpirun = first_present(prefix, {"bin"}, "mpirun.openmpi");
  if (!mpirun) mpirun = first_present(prefix, {"bin"}, "mpirun");
  const std::optional<fs::path> library = first_present(
      prefix, {"lib", "lib64", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"}, kLibraryName);
  if (!mpirun || !library) return std::nullopt;
  return MpiInstallation{prefix, *mpirun, *library};
}

std::vector<fs::path> likely_prefixes() {
  std::vector<fs::path> prefixes;
  const auto add_parent = [&](const fs::path& folder) {
    if (folder.is_absolute()) prefixes.push_back((folder / "..").lexically_normal());
  };
  // The library of the mpirun that started this process.
  if (const char* folder = std::getenv("OMPI_LIBDIR_LOC")) add_parent(folder);
  std::error_code ignored;
  add_parent(fs::read_symlink("/proc/self/exe", ignored).parent_path());
  const char* path = std::getenv("PATH");
  std::istringstream folders(path ? path : "");
  for (std::string folder; std::getline(folders, folder, ':');) add_parent(folder);
#ifdef LANNER_MPIRUN
  add_parent(fs::path(LANNER_MPIRUN).parent_path());
#endif
  return prefixes;
}

}  // namespace

MpiInstallation find_mpi() {
  if (const char* prefix = std::getenv("LANNER_MPI"); prefix && *prefix) {
    if (const auto found = installation_in(fs::absolute(prefix))) return *found;
    fail("LANNER_MPI is {}, which lacks Open MPI's bin/mpirun or lib/{}", prefix, kLibraryName);
  }
  for (const fs::path& prefix : likely_prefixes()) {
    if (const auto found = installation_in(prefix)) return *found;
  }
  fail(
      "--tensor-parallel needs Open MPI, and there is none on PATH. Install it (apt install "
      "openmpi-bin, or conda install -c conda-forge openmpi), or set LANNER_MPI to its folder");
}

std::optional<MpiPlace> find_mpi_place() {
  MpiPlace place;
  for (const auto& [name, field] : {std::pair{"OMPI_COMM_WORLD_RANK", &place.rank},
                                    {"OMPI_COMM_WORLD_SIZE", &place.ranks},
                                    {"OMPI_COMM_WORLD_LOCAL_RANK", &place.local_rank},
                                    {"OMPI_COMM_WORLD_LOCAL_SIZE", &place.local_ranks}}) {
    const char* text = std::getenv(name);
    if (!text) return std::nullopt;
    *field = std::atoi(text);
  }
  return place;
}

void* Mpi::find(const char* name) const {
  void* address = dlsym(library_, name);
  if (!address) fail("the MPI library lacks {}; lanner needs Open MPI 4 or later", name);
  return address;
}

template <class... Arguments>
void Mpi::call(void* function, Arguments... arguments) {
  const std::lock_guard lock(mutex_);
  if (finalized_) return;
  const int code = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  if (code == 0) return;
  char text[256] = "";  // MPI_MAX_ERROR_STRING
  int length = 0;
  reinterpret_cast<int (*)(int, char*, int*)>(find("MPI_Error_string"))(code, text, &length);
  fail("a rank has died or cannot be reached: {}", text);
}

Mpi::Mpi(const fs::path& library) {
  // UCX, which the library may load, would take SIGHUP for itself.
  setenv("UCX_DEBUG_SIGNO", "0", 0);
  library_ = dlopen(library.c_str(), RTLD_NOW | RTLD_GLOBAL);  // its plug-ins need its symbols
  if (!library_) fail("cannot load Open MPI: {}", dlerror());
  world_ = find("ompi_mpi_comm_world");
  byte_ = find("ompi_mpi_byte");
  test_ = find("MPI_Test");
  broadcast_ = find("MPI_Ibcast");
  all_gather_ = find("MPI_Iallgather");
  all_to_all_ = find("MPI_Ialltoall");
  send_ = find("MPI_Issend");
  receive_ = find("MPI_Irecv");

  int provided = 0;
  call(find("MPI_Init_thread"), nullptr, nullptr, kThreadSerialized, &provided);
  if (provided < kThreadSerialized) fail("{} was built without threads", library.string());
  call(find("MPI_Comm_set_errhandler"), world_, find("ompi_mpi_errors_return"));
}

Mpi::Request Mpi::broadcast(std::span<std::byte> bytes) {
  Request request = nullptr;
  call(broadcast_, bytes.data(), static_cast<int>(bytes.size()), byte_, 0, world_, &request);
  return request;
}

Mpi::Request Mpi::all_gather(std::span<const std::byte> own, std::byte* all) {
  Request request = nullptr;
  const auto count = static_cast<int>(own.size());
  call(all_gather_, own.data(), count, byte_, all, count, byte_, world_, &request);
  return request;
}

Mpi::Request Mpi::all_to_all(const std::byte* sent, std::byte* received, size_t bytes_for_each) {
  Request request = nullptr;
  const auto count = static_cast<int>(bytes_for_each);
  call(all_to_all_, sent, count, byte_, received, count, byte_, world_, &request);
  return request;
}

Mpi::Request Mpi::ping(int rank) {
  Request request = nullptr;
  call(send_, nullptr, 0, byte_, rank, kPingTag, world_, &request);
  return request;
}

Mpi::Request Mpi::listen(int rank) {
  Request request = nullptr;
  call(receive_, nullptr, 0, byte_, rank, kPingTag, world_, &request);
  return request;
}

bool Mpi::is_done(Request& request) {
  int done = 0;
  call(test_, &request, &done, nullptr);
  return done != 0;
}

void Mpi::finalize() {
  std::unique_lock lock(mutex_);
  finalized_ = true;
  lock.unlock();
  reinterpret_cast<int (*)()>(find("MPI_Finalize"))();
}

}  // namespace lanner
