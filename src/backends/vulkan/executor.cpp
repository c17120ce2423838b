#include "backends/vulkan/executor.h"

#include <algorithm>

#include "backends/common/flights.h"
#include "backends/common/replay_cache.h"
#include "backends/common/step_tables.h"
#include "backends/vulkan/offload/expert_stream.h"
#include "backends/vulkan/ops/pass.h"
#include "backends/vulkan/sampler.h"
#include "program/buffer_plan.h"
#include "program/op_description.h"

namespace lanner::vulkan {
namespace {

constexpr int64_t kBytesForDriver = 128 << 20;

// Whose rows an op works on.
Rows rows_of(const Program& program, const Op& op) {
  const OpDescription description = describe_op(op);
  const Value value = description.written ? *description.written : description.reads.front();
  return program.buffers[value.buffer].rows;
}

// How a program divides the memory that its steps work in.
struct ScratchPlan {
  BufferPlan buffers;
  int64_t largest_workspace = 0;
  ExchangeBytes exchange{};

  ScratchPlan(const Program& program, const Limits& limits)
      : buffers(plan_buffers(buffer_lifetimes(program, limits.rows, limits.outputs), 256)) {
    for (const Op& op : program.ops) {
      const int rows = rows_of(program, op) == Rows::All ? limits.rows : limits.outputs;
      const auto bytes_for = [&](const auto& kind) {
        return workspace_bytes(program, kind, rows, limits.context);
      };
      largest_workspace = std::max(largest_workspace, std::visit(bytes_for, op));
      if (const auto* handoff = std::get_if<Handoff>(&op)) make_room_for(*handoff, rows);
      if (const auto* experts = std::get_if<Experts>(&op); experts && experts->hosted) {
        make_room_for({.in = experts->hosted->in, .out = experts->out}, rows);
      }
    }
  }

  void make_room_for(const Handoff& handoff, int rows) {
    const auto [in, out] = exchange_bytes(handoff, rows);
    exchange = {std::max(exchange[0], in), std::max(exchange[1], out)};
  }
};

// What a step has to itself. The scratch is shared, since steps run one after another.
struct Flight {
  explicit Flight(Context& context) : forward(context), sampling(context) {}

  Commands forward, sampling;
  // Decode steps, by their pass, rows, sequences, longest sequence, adapters, size of tables and
  // rounds.
  ReplayCache<std::array<int64_t, 8>, Commands> recordings;
  Memory description, inputs, outputs, logits;
  Sampler::Transfers transfers;
  const Step* step = nullptr;
  Commands* running = nullptr;  // `forward`, or a recording
  Frame frame;
};

class VulkanExecutor final : public Executor {
 public:
  VulkanExecutor(Context& context, const SizedProgram& sized, const Weights& weights,
                 VulkanKvStore& kv, VulkanScratch& scratch)
      : context_(context),
        program_(sized.program),
        limits_(sized.limits),
        weights_(weights),
        cache_(kv.cache),
        states_(kv.states),
        kept_(kv.kept),
        scratch_(scratch.arenas),
        sampler_(context, limits_, vocabulary_of(program_), scratch_, VulkanScratch::kSampling),
        description_bytes_(description_capacity(program_, limits_)),
        spliced_width_(spliced_width(program_)),
        flights_(context) {
    const ScratchPlan plan(program_, limits_);
    exchange_ = Memory(context.device, Where::Host, plan.exchange, "rows that are handed off");
    if (!hosted_stacks(program_).empty()) {
      expert_stream_ = std::make_unique<ExpertStream>(context, program_, limits_);
    }
    for (const int64_t offset : plan.buffers.offsets) {
      buffers_.push_back(scratch_[VulkanScratch::kBuffers] + offset);
    }
    for (Flight& flight : flights_) {
      flight.description = Memory(context.device, Where::Host, description_bytes_, "a step");
      flight.inputs = host_copies(program_.inputs);
      flight.outputs = host_copies(program_.outputs);
      flight.transfers = sampler_.make_transfers();
    }
  }

  ~VulkanExecutor() override {
    context_.device.wait_until_idle();
    context_.pipelines.save();
  }

  void submit(const Step& step) override {
    check_step(step, limits_);
    Flight& flight = flights_.start();
    flight.step = &step;
    flight.frame = describe(
        step, cache_, states_, kept_,
        attention_tiling(context_.device.abilities(), context_.options.deterministic),
        spliced_width_, {flight.description[0].mapped, static_cast<size_t>(description_bytes_)},
        scratch_[VulkanScratch::kStepTables].address);
    for (size_t i = 0; i < program_.inputs.size(); ++i) {
      std::ranges::copy(std::as_bytes(std::span(step.inputs[i])), flight.inputs[i].mapped);
    }
    if (step.return_logits && program_.logits && flight.logits.empty()) {
      flight.logits = host_copies({{"logits", *program_.logits}});
    }
    if (expert_stream_) expert_stream_->start(step, flight.frame);
    flight.running = &forward_commands(flight);
    flight.running->submit();
  }

  void sample(std::span<const TokenMask> masks) override {
    Flight& flight = flights_.newest();
    // Partners are called here, so that they do not hold back the results of the step before.
    flight.running->resume(*flight.step);
    Commands& commands = flight.sampling;
    commands.begin(profiling_);
    if (program_.logits && flight.frame.picked.count > 0 && flight.step->rounds == 0) {
      sampler_.record(commands, flight.transfers, *flight.step, flight.frame,
                      record_logits(flight, commands, 0), masks);
    }
    commands.end();
    commands.submit_to_wait();
  }

  const StepResult& wait() override {
    Flight& flight = flights_.finish();
    flight.sampling.wait();
    result_.values.resize(program_.outputs.size());
    for (size_t i = 0; i < program_.outputs.size(); ++i) {
      const Value value = program_.outputs[i].value;
      result_.values[i].clear();
      if (is_written(value, flight))
        read(value, flight.frame, flight.outputs[i], result_.values[i]);
    }
    result_.logits.clear();
    if (program_.logits) {
      sampler_.collect(flight.transfers, *flight.step, result_.outputs);
      if (flight.step->return_logits && flight.frame.picked.count > 0) {
        const auto* first = reinterpret_cast<const float*>(flight.logits[0].mapped);
        result_.logits.assign(first, first + result_.outputs.size() * program_.logits->width);
      }
    }
    if (profiling_) {
      flight.forward.add_profile(profile_);
      flight.sampling.add_profile(profile_);
    }
    return result_;
  }

  void start_profile() override {
    profiling_ = context_.device.properties().limits.timestampComputeAndGraphics;
  }

  std::vector<KernelProfile> finish_profile() override {
    profiling_ = false;
    return std::exchange(profile_, {});
  }

 private:
  // Room on the host for the whole buffer of each value.
  Memory host_copies(const std::vector<NamedValue>& values) const {
    std::vector<int64_t> sizes;
    for (const NamedValue& named : values) {
      const Buffer& buffer = program_.buffers[named.value.buffer];
      sizes.push_back(int64_t{4} * buffer.width *
                      (buffer.rows == Rows::All ? limits_.rows : limits_.outputs));
    }
    return {context_.device, Where::Host, sizes, "a step's inputs or results"};
  }

  bool is_written(Value value, const Flight& flight) const {
    return program_.buffers[value.buffer].pass == flight.step->pass;
  }

  int64_t buffer_bytes(Value value, const Frame& frame) const {
    const Buffer& buffer = program_.buffers[value.buffer];
    return int64_t{4} * buffer.width * frame.rows(buffer.rows).count;
  }

  void read(Value value, const Frame& frame, const Place& copy, std::vector<float>& out) const {
    const Buffer& buffer = program_.buffers[value.buffer];
    const int64_t rows = frame.rows(buffer.rows).count;
    const float* first = reinterpret_cast<const float*>(copy.mapped) + value.offset;
    out.resize(rows * value.width);
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(first + row * buffer.width, value.width, out.begin() + row * value.width);
    }
  }

  Commands& forward_commands(Flight& flight) {
    const Frame& frame = flight.frame;
    const bool decodes = frame.picks_all && !frame.has_spans && frame.tiles.count == 0;
    const Step& step = *flight.step;
    if (!decodes || profiling_ || (step.rounds > 0 && step.return_logits)) {
      record_forward(flight, flight.forward);
      return flight.forward;
    }
    const std::array<int64_t, 8> key = {step.pass,     frame.all.count,    frame.runs.count,
                                        frame.longest, frame.has_adapters, frame.bytes,
                                        step.rounds,   step.rounds_stay};
    return flight.recordings.find(key, [&] {
      Commands commands(context_);
      record_forward(flight, commands);
      return commands;
    });
  }

  // Returns their address, and copies them to the host if the step asks.
  Address record_logits(const Flight& flight, Commands& commands, int round) const {
    const Place& logits = buffers_[program_.logits_of(flight.step->pass)->buffer];
    const int64_t bytes = buffer_bytes(*program_.logits, flight.frame);
    if (flight.step->return_logits) commands.copy(logits, flight.logits[0] + round * bytes, bytes);
    return logits.address;
  }

  void record_forward(const Flight& flight, Commands& commands) const {
    const Frame& frame = flight.frame;
    commands.begin(profiling_);
    commands.copy(flight.description[0], scratch_[VulkanScratch::kStepTables], frame.bytes);
    for (size_t i = 0; i < program_.inputs.size(); ++i) {
      const Value value = program_.inputs[i].value;
      commands.copy(flight.inputs[i], buffers_[value.buffer], buffer_bytes(value, frame));
    }
    const Pass pass{program_,
                    weights_,
                    cache_,
                    states_,
                    context_.device.abilities(),
                    context_.options.deterministic,
                    buffers_,
                    scratch_[VulkanScratch::kWorkspace].address,
                    exchange_,
                    sampler_.slot_words(),
                    frame,
                    commands,
                    expert_stream_.get()};
    const auto record_ops = [&] {
      for (const Op& op : ops_of_pass(program_, flight.step->pass)) {
        if (frame.rows(rows_of(program_, op)).count == 0) continue;
        std::visit([&](const auto& kind) { record(pass, kind); }, op);
      }
    };
    if (flight.step->rounds == 0) record_ops();
    for (int round = 0; round < flight.step->rounds; ++round) {
      sampler_.start_round(commands, *flight.step, frame, round);
      record_ops();
      sampler_.end_round(commands, flight.transfers, frame, record_logits(flight, commands, round),
                         round);
    }
    for (size_t i = 0; i < program_.outputs.size(); ++i) {
      const Value value = program_.outputs[i].value;
      if (!is_written(value, flight)) continue;
      commands.copy(buffers_[value.buffer], flight.outputs[i], buffer_bytes(value, frame));
    }
    commands.end();
  }

  Context& context_;
  Program program_;
  Limits limits_;
  const Weights& weights_;
  const KvCache& cache_;
  const StateSlots& states_;
  const KeptMemory& kept_;
  const Memory& scratch_;
  Sampler sampler_;
  Memory exchange_;
  std::unique_ptr<ExpertStream> expert_stream_;
  std::vector<Place> buffers_;
  int64_t description_bytes_;
  int spliced_width_;

  Flights<Flight> flights_;
  StepResult result_;
  bool profiling_ = false;
  std::vector<KernelProfile> profile_;
};

}  // namespace

Footprint footprint_of(const Program& program, const Limits& limits) {
  const ScratchPlan plan(program, limits);
  const VulkanKvStore kv(program, limits);
  ScratchSize scratch{
      {plan.buffers.bytes, plan.largest_workspace, description_capacity(program, limits)}};
  for (const int64_t bytes : Sampler::arena_sizes(limits, vocabulary_of(program))) {
    scratch.arenas.push_back(bytes);
  }
  Footprint footprint{.weight_bytes = Weights(program).bytes(),
                      .scratch = std::move(scratch),
                      .executor_bytes = kBytesForDriver + ExpertStream::device_bytes(program),
                      .page_bytes = kv.cache.page_bytes(),
                      .state_bytes = kv.states.slot_bytes()};
  kv.kept.layout.add_to(footprint);
  return footprint;
}

std::unique_ptr<Executor> make_executor(Context& context, const SizedProgram& sized,
                                        const Weights& weights, VulkanKvStore& kv,
                                        VulkanScratch& scratch) {
  return std::make_unique<VulkanExecutor>(context, sized, weights, kv, scratch);
}

}  // namespace lanner::vulkan
