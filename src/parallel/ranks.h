#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "parallel/launcher.h"
#include "parallel/mpi.h"

namespace lanner {

// The processes that run one model together, as one of them sees them. All make the same calls in
// the same order, from one thread at a time.
//
// Another thread watches for a rank that has died or stopped answering. Every call then throws, and
// a little later, when requests have had their errors, the process exits with status 1.
class Ranks {
 public:
  // One rank, which needs no MPI.
  Ranks() = default;
  // Joins the ranks that mpirun started. If it did not start this process, the others are started
  // here.
  explicit Ranks(int count);
  ~Ranks();

  const MpiPlace& place() const { return place_; }

  // Gives every rank the message of rank 0. Waiting long for one takes next to no CPU time.
  void broadcast(std::vector<std::byte>& message);

  template <class Plain>
  std::vector<Plain> gather(const Plain& own) {
    std::vector<Plain> all(place_.ranks, own);
    if (mpi_) await(mpi_->all_gather(std::as_bytes(std::span(&own, 1)), bytes_of(all)), kIdle);
    return all;
  }

  // Each element is added in the order of the ranks, however many there are. MPI_Allreduce picks
  // its order by the size, and a request's bits would then depend on its batch.
  void sum(std::span<const float> own, std::span<float> total);

  // The orderly end, after which no call may follow. Without it, mpirun ends the other ranks.
  void leave();

  void report_failure(const std::string& reason);
  bool has_failed() const { return failed_; }
  void check() const;
  // For ending a wait that `check` cannot. It is called on a thread of its own.
  void on_failure(std::function<void()> interrupt);

 private:
  // How long a wait spins before it sleeps.
  static constexpr std::chrono::microseconds kIdle{1000}, kBusy{200'000};

  template <class Plain>
  static std::byte* bytes_of(std::vector<Plain>& items) {
    return reinterpret_cast<std::byte*>(items.data());
  }
  void await(Mpi::Request request, std::chrono::microseconds spin);
  void sum_piece(std::span<const float> own, std::span<float> total);
  void add_terms(std::span<float> total) const;

  void watch();
  void look_for_failure();
  bool stops_within(std::chrono::milliseconds time);
  void stop_watching();
  [[noreturn]] void exit_in_failure();

  MpiPlace place_;
  std::unique_ptr<Launcher> launcher_;
  std::unique_ptr<Mpi> mpi_;
  std::vector<float> terms_, padded_, share_;

  struct Peer {
    int rank;
    Mpi::Request request = nullptr;
    int silent_ticks = 0;
  };
  std::vector<Peer> peers_;
  int hasty_ticks_ = 0;

  std::atomic<bool> joined_ = false, failed_ = false;
  mutable std::mutex mutex_;
  std::condition_variable stopping_changed_;
  bool stopping_ = false;
  std::string failure_;
  std::function<void()> interrupt_;
  std::thread watcher_;
};

}  // namespace lanner
