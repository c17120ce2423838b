#include "engine/load/tensor_parallel.h"

#include <algorithm>

#include "base/error.h"
#include "base/os/machine.h"
#include "base/os/process.h"
#include "engine/engine_parts.h"
#include "engine/load/devices.h"
#include "hub/hub.h"
#include "parallel/rank_group.h"

namespace lanner {
namespace {

Collectives wanted_collectives() {
  const std::string name = environment_variable("LANNER_COLLECTIVES");
  if (name.empty()) return Collectives::Best;
  if (name == "mpi") return Collectives::Mpi;
  if (name == "nccl") return Collectives::Nccl;
  fail("LANNER_COLLECTIVES is \"{}\": use mpi or nccl, or unset it", name);
}

// The devices that a machine's ranks take in turn: the one that is named, or all of a kind.
std::vector<std::string> devices_for(const std::string& wanted) {
  if (wanted != "auto" && wanted != "cuda" && wanted != "vulkan") return {wanted};
  std::vector<std::string> names = list_devices();
  const std::string kind = wanted == "auto" ? names[0].substr(0, names[0].find(':')) : wanted;
  std::erase_if(names, [&](const std::string& name) { return !name.starts_with(kind + ':'); });
  return names.empty() ? std::vector{wanted} : names;
}

// Ranks that may run on the same cores divide them. Those that mpirun has bound apart keep theirs.
int cores_of_rank(Ranks& ranks) {
  std::string where = machine_name();
  for (const int cpu : allowed_cpus()) where += str(" {}", cpu);
  const size_t own = std::hash<std::string>()(where);
  return std::max<int>(usable_cores() / std::ranges::count(ranks.gather(own), own), 1);
}

std::unique_ptr<Device> open_for_rank(const std::string& device, int cores,
                                      const EngineOptions& options) {
  return open_device(device, {.threads = options.threads > 0 ? options.threads : cores,
                              .deterministic = options.deterministic});
}

RankShare measure(const Program& program) {
  RankShare share;
  std::vector<bool> is_outer(program.weights.size());
  for (const Op& op : program.ops) {
    if (const auto* embed = std::get_if<Embed>(&op)) is_outer[embed->table] = true;
    if (const auto* linear = std::get_if<Linear>(&op); linear && linear->out == program.logits) {
      is_outer[linear->parts[0].weight] = true;
    }
    if (const auto* sum = std::get_if<Handoff>(&op)) {
      ++share.sums;
      share.summed_bytes += sum->out.width * int64_t{sizeof(float)};
    }
  }
  for (size_t i = 0; i < is_outer.size(); ++i) {
    (is_outer[i] ? share.other_weight_bytes : share.layer_weight_bytes) +=
        program.weights[i].bytes();
  }
  for (const Cache& cache : program.caches) {
    share.kv_values += int64_t{cache.heads} * (cache.key_size + cache.value_size);
  }
  return share;
}

}  // namespace

bool follow_rank_0(const EngineOptions& options) {
  if (options.tensor_parallel <= 1 || own_rank() == 0) return false;
  try {
    EngineOptions own = options;
    own.chat_template_file.clear();  // only rank 0 reads it, and it may be on that machine alone
    check_options(own);
    start_ranks(options).ranks->follow([&] {
      ModelPlan plan;
      read_models(plan, ModelFiles(locate_model(options.model)), options);
      return fuse(std::move(plan.model.program), {});
    });
  } catch (const Error& error) {
    fail("rank {}: {}", own_rank(), error.what());
  }
  return true;
}

// One rank needs no sums, but may be made to run them, to try the library.
bool uses_ranks(const EngineOptions& options) {
  return options.tensor_parallel > 1 ||
         (options.tensor_parallel == 1 && wanted_collectives() != Collectives::Best);
}

Placement start_ranks(const EngineOptions& options) {
  const RankOptions group{wanted_collectives(), options.deterministic};
  auto ranks = options.tensor_parallel > 1 ? std::make_shared<Ranks>(options.tensor_parallel)
                                           : std::make_shared<Ranks>();
  const int cores = cores_of_rank(*ranks);
  const std::vector<std::string> devices = devices_for(options.device);
  Placement placement{
      open_for_rank(devices[ranks->place().local_rank % devices.size()], cores, options)};
  placement.ranks = std::make_unique<RankGroup>(std::move(ranks), *placement.device, group);
  return placement;
}

Placement imagine_ranks(const EngineOptions& options) {
  const std::vector<std::string> devices = devices_for(options.device);
  const int count = options.tensor_parallel;
  Placement placement{open_for_rank(devices[0], std::max(usable_cores() / count, 1), options)};
  placement.ranks =
      std::make_unique<RankGroup>(count, *placement.device, std::min<int>(devices.size(), count));
  return placement;
}

std::vector<RankShare> rank_shares(const Placement& placement) {
  std::vector<RankShare> shares;
  for (const Program& shard : placement.shards) shares.push_back(measure(shard));
  return shares;
}

}  // namespace lanner
