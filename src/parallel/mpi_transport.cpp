#ifdef LANNER_MPI_INCLUDE_DIR
#define OMPI_SKIP_MPICXX
#include <mpi.h>
#endif

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <sstream>
#include <vector>

#include "base/error.h"
#include "base/option_name.h"
#include "base/os/process.h"
#include "base/os/shared_library.h"
#include "parallel/transport.h"

namespace lanner {

#ifdef LANNER_MPI_INCLUDE_DIR

namespace {

namespace fs = std::filesystem;

constexpr int kPingTag = 1;
// Every version of Open MPI since 3 has this name, and the same binary interface.
constexpr const char* kLibraryName = "libmpi.so.40";

// When a rank dies, mpirun sends the others SIGCONT, and kills them half a second later. A rank
// that is silent for half of that time is taken for dead, so that requests still get their errors.
constexpr int kMostSilentTicksAfterSigcont = std::chrono::milliseconds(250) / kWatchTick;
std::atomic<bool> got_sigcont = false;

// A library with no mpirun beside it cannot be the one that started this process.
std::optional<fs::path> library_in(const fs::path& prefix) {
  if (!can_read(prefix / "bin/mpirun") && !can_read(prefix / "bin/mpirun.openmpi")) return {};
  for (const char* folder : {"lib", "lib64", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"}) {
    if (can_read(prefix / folder / kLibraryName)) return prefix / folder / kLibraryName;
  }
  return {};
}

fs::path find_library() {
  if (const std::string prefix = environment_variable("LANNER_MPI"); !prefix.empty()) {
    if (const auto found = library_in(fs::absolute(prefix))) return *found;
    fail("LANNER_MPI is {}, which lacks Open MPI's bin/mpirun or lib/{}", prefix, kLibraryName);
  }
  // Each is one level below a prefix. mpirun sets the first to its own library's folder.
  std::vector<fs::path> folders = {environment_variable("OMPI_LIBDIR_LOC"),
                                   program_path().parent_path()};
  std::istringstream path(environment_variable("PATH"));
  for (std::string folder; std::getline(path, folder, ':');) folders.emplace_back(folder);
  folders.emplace_back(LANNER_MPI_INCLUDE_DIR);
  for (const fs::path& folder : folders) {
    if (!folder.is_absolute()) continue;
    if (const auto found = library_in((folder / "..").lexically_normal())) return *found;
  }
  fail("mpirun started this process, but Open MPI is not on PATH; set LANNER_MPI to its folder");
}

SharedLibrary load_mpi(const RankPlace& place) {
  // UCX, which the library may load, would take SIGHUP for itself.
  set_environment_default("UCX_DEBUG_SIGNO", "0");
  // By default a broken connection aborts the process, with its requests unanswered.
  if (place.local_ranks < place.ranks) set_environment_default("OMPI_MCA_mpi_ft_enable", "1");
  return SharedLibrary(find_library().string(), SharedLibrary::Symbols::Global);
}

// MPI's own waits spin for ever, so only the calls that return at once are used.
class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(const RankPlace& place) : place_(place), library_(load_mpi(place)) {
    for (int rank = 0; rank < place.ranks; ++rank) {
      if ((rank == 0) != (place.rank == 0)) peers_.push_back({rank});
    }
    if (place.rank == 0) notice_continuing(got_sigcont);
    int provided = 0;
    call(LANNER_FUNCTION_IN(library_, MPI_Init_thread), nullptr, nullptr, MPI_THREAD_SERIALIZED,
         &provided);
    if (provided < MPI_THREAD_SERIALIZED) fail("this Open MPI was built without threads");
    call(LANNER_FUNCTION_IN(library_, MPI_Comm_set_errhandler), world_,
         static_cast<MPI_Errhandler>(library_.address_of("ompi_mpi_errors_return")));
  }

  RankPlace place() const override { return place_; }

  void broadcast(std::span<std::byte> bytes, const Wait& wait) override {
    finish(start(broadcast_, bytes.data(), static_cast<int>(bytes.size()), byte_, 0), wait);
  }

  void all_gather(std::span<const std::byte> own, std::byte* all, const Wait& wait) override {
    const auto count = static_cast<int>(own.size());
    finish(start(all_gather_, own.data(), count, byte_, all, count, byte_), wait);
  }

  void all_to_all(const std::byte* sent, std::byte* received, size_t part_bytes,
                  const Wait& wait) override {
    const auto count = static_cast<int>(part_bytes);
    finish(start(all_to_all_, sent, count, byte_, received, count, byte_), wait);
  }

  void leave() override {
    std::unique_lock lock(mutex_);
    finalized_ = true;
    lock.unlock();
    LANNER_FUNCTION_IN(library_, MPI_Finalize)();
  }

  // Rank 0 pings each of the others. A ping is done once its receiver has listened for it.
  void look_for_failure() override {
    const bool just_continued = got_sigcont.exchange(false);
    hasty_ticks_left_ =
        just_continued ? 2 * kMostSilentTicksAfterSigcont : std::max(hasty_ticks_left_ - 1, 0);
    const int patience = hasty_ticks_left_ > 0 ? kMostSilentTicksAfterSigcont : kMostSilentTicks;
    for (Peer& peer : peers_) {
      if (just_continued) peer.silent_ticks = 0;
      if (!peer.ping || is_done(peer.ping)) {
        peer.silent_ticks = 0;
        peer.ping = place_.rank == 0 ? start(send_, nullptr, 0, byte_, peer.rank, kPingTag)
                                     : start(receive_, nullptr, 0, byte_, peer.rank, kPingTag);
      } else if (++peer.silent_ticks >= patience) {
        fail("rank {} has died, or stopped answering", peer.rank);
      }
    }
  }

 private:
  struct Peer {
    int rank;
    MPI_Request ping = nullptr;
    int silent_ticks = 0;
  };

  // Two threads make calls, and the library allows one at a time.
  template <class Function, class... Arguments>
  void call(Function* function, Arguments... arguments) {
    const std::lock_guard lock(mutex_);
    if (finalized_) return;
    const int code = function(arguments...);
    if (code == MPI_SUCCESS) return;
    char text[MPI_MAX_ERROR_STRING] = "";
    int length = 0;
    LANNER_FUNCTION_IN(library_, MPI_Error_string)(code, text, &length);
    fail("a rank has died or cannot be reached: {}", text);
  }

  template <class Function, class... Arguments>
  MPI_Request start(Function* function, Arguments... arguments) {
    MPI_Request request = nullptr;
    call(function, arguments..., world_, &request);
    return request;
  }

  bool is_done(MPI_Request& request) {
    int done = 0;
    call(test_, &request, &done, MPI_STATUS_IGNORE);
    return done != 0;
  }

  void finish(MPI_Request request, const Wait& wait) {
    wait([&] { return is_done(request); });
  }

  const RankPlace place_;
  const SharedLibrary library_;
  // MPI_COMM_WORLD and MPI_BYTE are the addresses of these symbols, and would need linking.
  MPI_Comm world_ = static_cast<MPI_Comm>(library_.address_of("ompi_mpi_comm_world"));
  MPI_Datatype byte_ = static_cast<MPI_Datatype>(library_.address_of("ompi_mpi_byte"));
  decltype(&MPI_Test) test_ = LANNER_FUNCTION_IN(library_, MPI_Test);
  decltype(&MPI_Ibcast) broadcast_ = LANNER_FUNCTION_IN(library_, MPI_Ibcast);
  decltype(&MPI_Iallgather) all_gather_ = LANNER_FUNCTION_IN(library_, MPI_Iallgather);
  decltype(&MPI_Ialltoall) all_to_all_ = LANNER_FUNCTION_IN(library_, MPI_Ialltoall);
  decltype(&MPI_Issend) send_ = LANNER_FUNCTION_IN(library_, MPI_Issend);
  decltype(&MPI_Irecv) receive_ = LANNER_FUNCTION_IN(library_, MPI_Irecv);

  std::mutex mutex_;
  bool finalized_ = false;
  std::vector<Peer> peers_;
  int hasty_ticks_left_ = 0;
};

}  // namespace

std::unique_ptr<Transport> open_mpi_transport(const RankPlace& place) {
  return std::make_unique<MpiTransport>(place);
}

#else

std::unique_ptr<Transport> open_mpi_transport(const RankPlace& /*place*/) {
  fail(
      "mpirun started this process, but this build has no MPI, which lanner has only on Linux; "
      "{} needs none on one machine",
      option_name("tensor_parallel"));
}

#endif

std::optional<RankPlace> place_given_by_mpirun() {
  RankPlace place;
  for (const auto& [name, field] : {std::pair{"OMPI_COMM_WORLD_RANK", &place.rank},
                                    {"OMPI_COMM_WORLD_SIZE", &place.ranks},
                                    {"OMPI_COMM_WORLD_LOCAL_RANK", &place.local_rank},
                                    {"OMPI_COMM_WORLD_LOCAL_SIZE", &place.local_ranks}}) {
    const std::string text = environment_variable(name);
    if (text.empty()) return std::nullopt;
    *field = std::atoi(text.c_str());
  }
  return place;
}

}  // namespace lanner
