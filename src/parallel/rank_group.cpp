#include "parallel/rank_group.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/log.h"
#include "base/option_name.h"
#include "base/os/machine.h"
#include "base/sizes.h"
#include "parallel/all_reduce.h"
#include "parallel/orders.h"
#include "parallel/shard.h"
#include "program/printer.h"

namespace lanner {
namespace {

constexpr std::string_view kCudaPrefix = "cuda:";

struct RankDevice {
  uint64_t identity;  // equal where ranks share memory
  bool is_cuda;
  RankOptions options;
};

RankDevice describe_device(const DeviceInfo& device, const RankOptions& options) {
  const bool is_cuda = device.name.starts_with(kCudaPrefix);
  const std::string identity =
      is_cuda ? cuda_card_identity(std::stoi(device.name.substr(kCudaPrefix.size())))
              : str("{} {}", machine_name(), device.name);
  return {std::hash<std::string>()(identity), is_cuda, options};
}

// Sends each step to the other ranks. If this rank's device fails, they cannot go on either.
class LeadingExecutor final : public Executor {
 public:
  LeadingExecutor(Ranks& ranks, std::unique_ptr<Executor> own)
      : ranks_(ranks), own_(std::move(own)) {}

  void submit(const Step& step) override {
    guarded([&] {
      if (step.pass == 0) {  // a draft head is on this rank alone
        OrderWriter writer(message_);
        writer.field(Order::Run);
        transfer_step(writer, step);
        ranks_.broadcast(message_);
      }
      own_->submit(step);
    });
  }

  void sample(std::span<const TokenMask> masks) override {
    guarded([&] { own_->sample(masks); });
  }

  const StepResult& wait() override {
    const StepResult* result = nullptr;
    guarded([&] { result = &own_->wait(); });
    return *result;
  }

  void start_profile() override { own_->start_profile(); }
  std::vector<KernelProfile> finish_profile() override { return own_->finish_profile(); }

 private:
  // The check at the end also catches a sum that was interrupted on the device.
  void guarded(const std::function<void()>& work) {
    ranks_.check();
    try {
      work();
    } catch (const std::exception& error) {
      ranks_.report_failure(error.what());
    }
    ranks_.check();
  }

  Ranks& ranks_;
  std::unique_ptr<Executor> own_;
  std::vector<std::byte> message_;
};

}  // namespace

RankGroup::RankGroup(std::shared_ptr<Ranks> ranks, Device& device, const RankOptions& options)
    : ranks_(std::move(ranks)), device_(device), count_(ranks_->place().ranks) {
  const RankDevice own = describe_device(device_.info(), options);
  const std::vector<RankDevice> all = ranks_->gather(own);
  std::set<uint64_t> identities;
  for (const RankDevice& other : all) identities.insert(other.identity);
  devices_ = static_cast<int>(identities.size());

  if (chooses_nccl(all[0].options, std::ranges::all_of(all, &RankDevice::is_cuda))) {
    device_.system_free_bytes();  // makes the device this thread's current one
    all_reduce_ = make_nccl_sum(ranks_);
  } else {
    all_reduce_ = make_host_sum(ranks_);
  }
  const int64_t sharers = std::ranges::count(all, own.identity, &RankDevice::identity);
  free_bytes_ = std::ranges::min(ranks_->gather(device_.system_free_bytes() / sharers));
}

RankGroup::RankGroup(int count, Device& device, int devices)
    : ranks_(std::make_shared<Ranks>()),
      device_(device),
      count_(count),
      devices_(devices),
      free_bytes_(device_.system_free_bytes() / ceil_div(count, devices)),
      all_reduce_(make_host_sum(ranks_)) {}

// During an error the others may be anywhere, so they are left to be killed.
RankGroup::~RankGroup() {
  if (ranks_->place().rank != 0 || ranks_->has_failed() || std::uncaught_exceptions() > 0) return;
  try {
    std::vector<std::byte> message;
    OrderWriter(message).field(Order::Stop);
    ranks_->broadcast(message);
    ranks_->leave();
  } catch (const Error& error) {
    ranks_->report_failure(error.what());
  }
}

// Every rank comes to the same answer.
bool RankGroup::chooses_nccl(const RankOptions& options, bool all_cuda) const {
  const bool required = options.collectives == Collectives::Nccl;
  if (!required && (options.collectives == Collectives::Mpi || !all_cuda)) return false;
  std::string obstacle;
  if (!all_cuda) {
    obstacle = "it works only between NVIDIA GPUs";
  } else if (devices_ < count_) {
    obstacle = "ranks share a GPU";
  } else if (options.deterministic && count_ > 2) {
    obstacle = str("it adds three terms or more in an order that {} does not allow",
                   option_name("deterministic"));
  } else {
    obstacle = load_nccl();
    const bool all_loaded = std::ranges::min(ranks_->gather(int{obstacle.empty()})) != 0;
    if (all_loaded) return true;
    if (obstacle.empty()) obstacle = "another rank cannot load it";
  }
  if (required) fail("NCCL cannot be used: {}", obstacle);
  if (ranks_->place().rank == 0) {
    log_warning(
        str("sums go through host memory, which is slow. NCCL cannot be used: {}", obstacle));
  }
  return false;
}

DeviceInfo RankGroup::info() const {
  DeviceInfo info = device_.info();
  info.description += str(", for each of {} ranks", count_);
  return info;
}

// Ceilings add up over ranks on a CPU, which have their own cores, and otherwise over devices.
Ceilings RankGroup::measure_ceilings() {
  const Ceilings own = device_.measure_ceilings();
  const int times = device_.info().host_memory ? count_ : devices_;
  return {own.bytes_per_second * times, own.operations_per_second * times};
}

Program RankGroup::shard_for(const Program& program, int rank) const {
  return fuse(shard(program, rank, count_, all_reduce_), device_.info().fusions);
}

std::vector<Program> RankGroup::shards_of(const Program& program) const {
  std::vector<Program> shards;
  for (int rank = 0; rank < count_; ++rank) shards.push_back(shard_for(program, rank));
  return shards;
}

Footprint RankGroup::footprint(std::span<const Program> shards, const Limits& limits) const {
  Footprint largest{.page_bytes = std::vector<int64_t>(shards[0].groups.size())};
  for (const Program& shard : shards) {
    const Footprint one = device_.size(shard, limits).footprint;
    for (const auto field :
         {&Footprint::weight_bytes, &Footprint::executor_bytes, &Footprint::state_bytes}) {
      largest.*field = std::max(largest.*field, one.*field);
    }
    largest.scratch.make_room_for(one.scratch);
    for (size_t g = 0; g < one.page_bytes.size(); ++g) {
      largest.page_bytes[g] = std::max(largest.page_bytes[g], one.page_bytes[g]);
    }
  }
  return largest;
}

// A hash of the program and of a sample of its weights, to notice one machine's stale copy.
uint64_t RankGroup::fingerprint(const Program& program) const {
  std::string text = str("{} {}", device_.info().page_tokens, print_program(program));
  for (const Weight& weight : program.weights) {
    if (!weight.is_stored) continue;  // reading a view may be slow, as when it quantizes
    std::string row(weight.row_bytes(), '\0');
    weight.read(0, std::as_writable_bytes(std::span(row)));
    text += std::to_string(std::hash<std::string>()(row));
  }
  return std::hash<std::string>()(text);
}

std::unique_ptr<Executor> RankGroup::load(const Program& program, const SizedProgram& own,
                                          std::span<const int> pages, ModelMemory& memory,
                                          ScratchSpace& scratch) {
  std::vector<std::byte> message;
  OrderWriter writer(message);
  writer.field(Order::Compile);
  writer.field(CompileOrder{fingerprint(program), own.limits});
  writer.list(std::vector(pages.begin(), pages.end()));
  ranks_->broadcast(message);
  std::unique_ptr<Executor> executor = memory.load(device_, own, pages, scratch);
  ranks_->gather('.');  // all are ready
  return std::make_unique<LeadingExecutor>(*ranks_, std::move(executor));
}

void RankGroup::follow(const std::function<Program()>& build_program) {
  std::array<Step, 2> steps;
  ModelMemory memory;
  std::unique_ptr<Executor> executor;
  std::vector<std::byte> message;
  // Where the sums run on the device, a step is queued while the last one runs, as on rank 0.
  const int most_in_flight = all_reduce_->on_device() ? 1 : 0;
  for (int in_flight = 0, turn = 0;;) {
    ranks_->broadcast(message);
    OrderReader reader(message);
    Order order{};
    reader.field(order);
    switch (order) {
      case Order::Compile: {
        CompileOrder compile{};
        std::vector<int> pages;
        reader.field(compile);
        reader.list(pages);
        const Program program = build_program();
        if (fingerprint(program) != compile.fingerprint) {
          fail("its model, {} or kind of device is not the same as rank 0's",
               option_name("quantize"));
        }
        const Program own = shard_for(program, ranks_->place().rank);
        executor = memory.load(device_, device_.size(own, compile.limits), pages);
        ranks_->gather('.');
        break;
      }
      case Order::Run:
        turn = 1 - turn;
        transfer_step(reader, steps[turn]);
        executor->submit(steps[turn]);
        executor->sample({});
        for (++in_flight; in_flight > most_in_flight; --in_flight) executor->wait();
        break;
      case Order::Stop:
        if (in_flight > 0) executor->wait();
        return ranks_->leave();
    }
  }
}

}  // namespace lanner
