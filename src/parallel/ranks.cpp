#include "parallel/ranks.h"

#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "base/error.h"
#include "base/sizes.h"

namespace lanner {
namespace {

using namespace std::chrono_literals;

// Up to here, every rank gets all terms and adds them. Above, each adds a share and passes that on,
// which moves fewer bytes in two rounds.
constexpr size_t kMaxFloatsInOneRound = 1 << 14;
constexpr size_t kMaxPieceFloats = 1 << 20;
constexpr auto kLongestSleep = 4ms;

// Silence is counted in ticks, so that time for which this process was suspended does not count.
constexpr auto kTick = 50ms;
constexpr int kPatientTicks = 10s / kTick;
constexpr auto kTimeToSendErrors = 2s;

// When a rank dies, mpirun sends the others SIGCONT, and kills them half a second later. A rank
// that is silent for part of that time is taken for dead, so that requests still get their errors.
constexpr int kHastyTicks = 250ms / kTick;
std::atomic<bool> continued = false;

void notice_sigcont() {
  struct sigaction action{};
  action.sa_handler = [](int) { continued = true; };
  action.sa_flags = SA_RESTART;
  sigaction(SIGCONT, &action, nullptr);
}

}  // namespace

Ranks::Ranks(int count) {
  const MpiInstallation installation = find_mpi();
  if (!find_mpi_place()) launcher_ = std::make_unique<Launcher>(installation, count);
  place_ = *find_mpi_place();
  if (place_.ranks != count) {
    fail("--tensor-parallel is {}, but mpirun started {} ranks", count, place_.ranks);
  }
  for (int rank = 0; rank < count; ++rank) {
    if ((rank == 0) != (place_.rank == 0)) peers_.push_back({rank});
  }
  if (!launcher_ && place_.rank == 0) notice_sigcont();
  // Else a broken connection aborts the process, with its requests unanswered.
  if (place_.local_ranks < count) setenv("OMPI_MCA_mpi_ft_enable", "1", 0);

  watcher_ = std::thread([this] { watch(); });
  try {
    mpi_ = std::make_unique<Mpi>(installation.library);
  } catch (...) {
    stop_watching();
    throw;
  }
  joined_ = true;
}

Ranks::~Ranks() {
  stop_watching();
  if (failed_ && std::uncaught_exceptions() == 0) exit_in_failure();
}

// MPI's own waits spin for ever. Sleeping for a 16th of the time waited so far adds little to it.
void Ranks::await(Mpi::Request request, std::chrono::microseconds spin) {
  const auto start = std::chrono::steady_clock::now();
  for (check(); !mpi_->is_done(request); check()) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited < spin) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 16, kLongestSleep));
    }
  }
}

void Ranks::broadcast(std::vector<std::byte>& message) {
  if (!mpi_) return;
  uint64_t size = message.size();
  await(mpi_->broadcast(std::as_writable_bytes(std::span(&size, 1))), kIdle);
  message.resize(size);
  await(mpi_->broadcast(message), kBusy);
}

void Ranks::sum(std::span<const float> own, std::span<float> total) {
  if (!mpi_) std::ranges::copy(own, total.begin());
  for (size_t first = 0; mpi_ && first < own.size(); first += kMaxPieceFloats) {
    const size_t count = std::min(kMaxPieceFloats, own.size() - first);
    sum_piece(own.subspan(first, count), total.subspan(first, count));
  }
}

void Ranks::sum_piece(std::span<const float> own, std::span<float> total) {
  const size_t ranks = place_.ranks;
  const auto make_room = [](std::vector<float>& floats, size_t size) {
    if (floats.size() < size) floats.resize(size);
  };
  if (ranks == 2 || own.size() <= kMaxFloatsInOneRound) {
    make_room(terms_, ranks * own.size());
    await(mpi_->all_gather(std::as_bytes(own), bytes_of(terms_)), kBusy);
    return add_terms(total);
  }
  const size_t each = ceil_div(own.size(), ranks);
  make_room(terms_, ranks * each);
  make_room(padded_, ranks * each);
  make_room(share_, each);
  const std::span share = std::span(share_).first(each);
  std::ranges::copy(own, padded_.begin());
  await(mpi_->all_to_all(bytes_of(padded_), bytes_of(terms_), share.size_bytes()), kBusy);
  add_terms(share);
  await(mpi_->all_gather(std::as_bytes(share), bytes_of(padded_)), kBusy);
  std::copy_n(padded_.begin(), total.size(), total.begin());
}

void Ranks::add_terms(std::span<float> total) const {
  const float* sum = terms_.data();
  for (int rank = 1; rank < place_.ranks; ++rank, sum = total.data()) {
    const float* term = terms_.data() + rank * total.size();
    for (size_t i = 0; i < total.size(); ++i) total[i] = sum[i] + term[i];
  }
}

void Ranks::leave() {
  if (!mpi_) return;
  mpi_->finalize();
  stop_watching();
  if (launcher_) launcher_->release();
}

void Ranks::report_failure(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (failed_) return;
  failure_ = reason;
  failed_ = true;
  if (interrupt_) std::thread(interrupt_).detach();
}

void Ranks::check() const {
  if (failed_) throw Error(failure_);
}

void Ranks::on_failure(std::function<void()> interrupt) {
  const std::lock_guard lock(mutex_);
  interrupt_ = std::move(interrupt);
}

void Ranks::watch() {
  termios terminal{};
  const bool on_terminal = tcgetattr(STDIN_FILENO, &terminal) == 0;
  while (!failed_) {
    if (stops_within(kTick)) return;
    try {
      look_for_failure();
    } catch (const Error& error) {
      report_failure(error.what());
    }
  }
  if (place_.rank == 0 && stops_within(kTimeToSendErrors)) return;
  // A chat may be in the middle of reading a line.
  if (on_terminal && tcgetpgrp(STDIN_FILENO) == getpgrp()) {
    tcsetattr(STDIN_FILENO, TCSANOW, &terminal);
  }
  exit_in_failure();
}

// Rank 0 pings each of the others. Those that it started itself let it be silent, as after Ctrl-Z,
// since mpirun ends them if it dies.
void Ranks::look_for_failure() {
  if (const auto words = launcher_ ? launcher_->last_words() : std::nullopt) {
    fail("a rank has died: {}", *words);
  }
  if (!joined_) return;
  static const bool trusts_rank_0 = was_launched_by_rank_0();
  const bool just_continued = continued.exchange(false);
  hasty_ticks_ = just_continued ? 2 * kHastyTicks : std::max(hasty_ticks_ - 1, 0);
  for (Peer& peer : peers_) {
    if (just_continued) peer.silent_ticks = 0;
    if (!peer.request || mpi_->is_done(peer.request)) {
      peer = {peer.rank, place_.rank == 0 ? mpi_->ping(peer.rank) : mpi_->listen(peer.rank)};
    } else if (!trusts_rank_0 &&
               ++peer.silent_ticks >= (hasty_ticks_ > 0 ? kHastyTicks : kPatientTicks)) {
      fail("rank {} has died, or stopped answering", peer.rank);
    }
  }
}

bool Ranks::stops_within(std::chrono::milliseconds time) {
  std::unique_lock lock(mutex_);
  return stopping_changed_.wait_for(lock, time, [&] { return stopping_; });
}

void Ranks::stop_watching() {
  if (!watcher_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stopping_changed_.notify_one();
  watcher_.join();
}

// Other threads may be stuck on a device, so nothing is unwound.
void Ranks::exit_in_failure() {
  std::fprintf(stderr, "error: %s\n", failure_.c_str());
  if (launcher_) launcher_->stop();
  std::_Exit(1);
}

}  // namespace lanner
