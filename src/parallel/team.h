#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "parallel/ranks.h"
#include "program/backend.h"

namespace lanner {

enum class Collectives : uint8_t { Best, Mpi, Nccl };

struct TeamOptions {
  Collectives collectives = Collectives::Best;
  bool deterministic = false;
};

// The devices of all ranks, which to the engine on rank 0 look like one. It takes one unfused
// program, and each rank compiles its shard of that. Memory is that of the rank with the least, and
// a footprint is the largest of any rank.
class Team final : public Backend {
 public:
  // Every rank makes one, at the same time.
  Team(std::shared_ptr<Ranks> ranks, std::unique_ptr<Backend> device, const TeamOptions& options);
  // Only for planning: `count` ranks, on that many `devices` like this one.
  Team(int count, std::unique_ptr<Backend> device, int devices);
  ~Team() override;

  DeviceInfo info() const override;
  int64_t free_bytes() const override { return free_bytes_; }
  Ceilings measure_ceilings() override;
  Footprint footprint(const Program& program, const Limits& limits) const override;
  std::unique_ptr<Executor> compile(const Program& program, const Limits& limits,
                                    std::span<const int> pages) override;

  // On every other rank, in place of all the above: does as rank 0 says, until it says to stop.
  void follow(const std::function<Program()>& build_program);

  // Each rank's fused program.
  const std::vector<Program>& shards(const Program& program) const;

 private:
  bool chooses_nccl(const TeamOptions& options, bool all_cuda) const;
  Program shard_for(const Program& program, int rank) const;
  uint64_t fingerprint(const Program& program) const;

  std::shared_ptr<Ranks> ranks_;
  std::unique_ptr<Backend> device_;
  int count_;
  int devices_ = 0;  // fewer than the ranks, where they share one
  int64_t free_bytes_ = 0;
  std::shared_ptr<Partner> all_reduce_;
  mutable std::vector<Program> shards_;
};

}  // namespace lanner
