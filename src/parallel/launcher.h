#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "parallel/mpi.h"

namespace lanner {

// Whether a Launcher started this process.
bool was_launched_by_rank_0();

// Has mpirun start ranks 1 and up on this machine, and makes this process rank 0.
//
// A process that mpirun starts has no terminal, is not the one that a user signals or waits for,
// and is killed as soon as another rank dies. So mpirun's rank 0 is only a shell that stands in: it
// passes its environment on to this process, which is all that joining takes, and then waits. If
// this process dies, the shell fails, and mpirun ends the other ranks.
class Launcher {
 public:
  // The others run this same command line. Changes the environment, so no other thread may
  // be running.
  Launcher(const MpiInstallation& mpi, int ranks);
  Launcher(const Launcher&) = delete;
  ~Launcher() { stop(); }

  // Once mpirun has ended, what it or the rank that failed said.
  std::optional<std::string> last_words();

  // The ranks have finalized, so that the stand-in may end without a fault.
  void release();
  // Ends whatever still runs, and waits for that.
  void stop();

 private:
  void spawn(const std::vector<std::string>& command, std::vector<std::string> environment);
  void adopt_environment();
  bool ends_within(int milliseconds);

  pid_t mpirun_ = 0;
  int stand_in_ = -1;  // mpirun's standard input and output, which are the shell's
  int messages_ = -1;  // its standard error, and every rank's
};

}  // namespace lanner
