#pragma once

#include <memory>
#include <string>
#include <vector>

#include "program/executor.h"
#include "program/fusion.h"
#include "program/limits.h"
#include "program/program.h"
#include "quant/strips.h"

// What a backend provides: a Device, and the four owners of memory that a Device makes.
//
//   const SizedProgram sized = device.size(program, limits);
//   auto weights = device.load_weights(sized);
//   auto kv = device.make_kv_store(sized, pages);
//   auto scratch = device.make_scratch(sized.footprint.scratch);
//   auto executor = device.compile(sized, *weights, *kv, *scratch);

namespace lanner {

// The bytes of each of the arenas that a step works in. A backend gives them a fixed order.
struct ScratchSize {
  std::vector<int64_t> arenas;

  int64_t bytes() const;
  // Grows each arena to at least the size that `other` has for it.
  void make_room_for(const ScratchSize& other);
  bool operator==(const ScratchSize&) const = default;
};

// What a program takes of a device.
struct Footprint {
  int64_t weight_bytes = 0;
  ScratchSize scratch;
  int64_t executor_bytes = 0;       // for step tables, recorded launches and the like
  std::vector<int64_t> page_bytes;  // of one page of each cache group
  int64_t state_bytes = 0;          // of one state slot

  // All that is neither weights nor cache.
  int64_t scratch_bytes() const { return scratch.bytes() + executor_bytes; }
  // `pages` has the number of pages in each cache group.
  int64_t cache_bytes(std::span<const int> pages, int state_slots) const;
  // Adds another program, which shares this one's scratch. Its cache groups follow this one's.
  void add(const Footprint& other);
};

// A program that a device can run, and what it takes there.
struct SizedProgram {
  const Program& program;
  Limits limits;
  Footprint footprint;
};

// A program's weights, in the layout of the backend's kernels. Executors only read them.
class WeightSet : public MemoryOwner {
 public:
  // Only for the CPU's weights, whose experts a GPU may stream.
  virtual std::optional<HostMatrix> host_matrix(WeightId) const { return std::nullopt; }
};

// A program's cache pages and state slots: all that its sequences keep from step to step.
class KvStore : public MemoryOwner {};

// The memory that a step computes and samples in. Executors may share it if they take turns: none
// submits while another has a step in flight. It holds nothing from one step to the next but the
// penalty counts of each slot, so only one of those executors may sample with penalties.
class ScratchSpace : public MemoryOwner {
  friend class Device;
  ScratchSize size_;
};

// Measured on the device at hand.
struct Ceilings {
  double bytes_per_second = 0, operations_per_second = 0;
};

struct DeviceOptions {
  int threads = 0;  // 0 for the cores that the process may use
  int device_index = 0;
  bool deterministic = false;
};

// A device's rough costs, for planning drafts. Time is counted in the bytes that the device could
// have read meanwhile.
struct DeviceSpeeds {
  double operations_per_byte;  // for the further rows of a small step
  double bytes_per_op;         // to start an op, and to wait for its end
  double slowdown, surcharge;  // see DraftCosts
};

struct DeviceInfo {
  std::string name;         // as --device takes it
  std::string description;  // the processor or card, and the instructions in use
  bool host_memory;         // KV pages then take memory only once they are used
  int page_tokens;
  int step_rows;   // a good default for Limits::rows
  KvType kv_type;  // the default
  Fusions fusions;
  DeviceSpeeds speeds;
  // What the backend has no kernels for. A program that needs any of it is refused by name.
  std::vector<std::string_view> missing_ops;  // as OpDescription::name
  std::vector<Format> missing_formats;
  bool integrated = false;  // a GPU whose memory is taken from the host's
};

// A processor or a card, with one memory budget for all the models on it. It outlives all that it
// makes.
class Device {
 public:
  virtual ~Device() = default;

  virtual DeviceInfo info() const = 0;
  virtual Ceilings measure_ceilings() = 0;
  // What the system says is free, less what this process has reserved and not yet touched.
  virtual int64_t system_free_bytes() const = 0;
  // Whether it takes Experts::hosted with a matrix in this encoding.
  virtual bool can_stream(const Encoding&) const { return false; }

  DeviceBudget& budget() { return budget_; }
  // What is free, as far as the budget allows.
  int64_t free_bytes() const;

  // Reads no weights. Throws if the device lacks an op, a fusion or a format of the program.
  SizedProgram size(const Program& program, const Limits& limits) const;

  // Each result keeps what it needs of the program, and counts against the budget while it lives.
  std::unique_ptr<WeightSet> load_weights(const SizedProgram& sized);
  // `pages` has the number of pages in each cache group.
  std::unique_ptr<KvStore> make_kv_store(const SizedProgram& sized, std::span<const int> pages);
  std::unique_ptr<ScratchSpace> make_scratch(const ScratchSize& size);
  // The executor borrows the other three. `weights` and `kv` were made for the same program.
  std::unique_ptr<Executor> compile(const SizedProgram& sized, const WeightSet& weights,
                                    KvStore& kv, ScratchSpace& scratch);

 private:
  // A backend's part of the methods above. It is given only owners that it made itself, so it may
  // cast them to its own classes.
  virtual Footprint footprint(const Program& program, const Limits& limits) const = 0;
  virtual std::unique_ptr<WeightSet> new_weights(const SizedProgram& sized) = 0;
  virtual std::unique_ptr<KvStore> new_kv_store(const SizedProgram& sized,
                                                std::span<const int> pages) = 0;
  virtual std::unique_ptr<ScratchSpace> new_scratch(const ScratchSize& size) = 0;
  virtual std::unique_ptr<Executor> new_executor(const SizedProgram& sized,
                                                 const WeightSet& weights, KvStore& kv,
                                                 ScratchSpace& scratch) = 0;

  template <class Make>
  auto charged(int64_t bytes, std::string_view what, const Make& make);

  DeviceBudget budget_;
};

}  // namespace lanner
