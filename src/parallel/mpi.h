#pragma once

#include <cstddef>
#include <filesystem>
#include <mutex>
#include <optional>
#include <span>

namespace lanner {

struct MpiInstallation {
  std::filesystem::path prefix, mpirun, library;
};

// Open MPI, in $LANNER_MPI, else beside this program, on PATH, or where it was at build time.
// Throws, saying how to get it, if there is none.
MpiInstallation find_mpi();

// Where mpirun has put this process.
struct MpiPlace {
  int rank = 0, ranks = 1;
  int local_rank = 0, local_ranks = 1;  // on this machine
};

// Nothing unless the environment is one that mpirun made.
std::optional<MpiPlace> find_mpi_place();

// The few calls that lanner makes, on the world of all ranks. The library is opened here, and never
// linked. None of the calls waits, and any thread may make them.
class Mpi {
 public:
  using Request = void*;

  explicit Mpi(const std::filesystem::path& library);

  Request broadcast(std::span<std::byte> bytes);  // from rank 0
  Request all_gather(std::span<const std::byte> own, std::byte* all);
  Request all_to_all(const std::byte* sent, std::byte* received, size_t bytes_for_each);
  // A ping is done once the other rank has listened for it.
  Request ping(int rank);
  Request listen(int rank);
  bool is_done(Request& request);

  // Waits for all ranks to call it. Later calls do nothing.
  void finalize();

 private:
  void* find(const char* name) const;
  template <class... Arguments>
  void call(void* function, Arguments... arguments);

  void *library_, *world_, *byte_, *test_, *broadcast_, *all_gather_, *all_to_all_, *send_,
      *receive_;
  std::mutex mutex_;
  bool finalized_ = false;
};

}  // namespace lanner
