#include "backends/cuda/executor.h"

#include <array>

#include "backends/common/flights.h"
#include "backends/common/replay_cache.h"
#include "backends/cuda/halves.h"
#include "backends/cuda/kernels/probes.h"
#include "backends/cuda/offload/expert_stream.h"
#include "backends/cuda/plan/plan.h"
#include "backends/cuda/sampler.h"

namespace lanner::cuda {
namespace {

constexpr int kMostGraphRows = 128;

// A value that crosses to or from the host.
struct Port {
  Floats floats;
  int width;
  Rows kind;
  int pass;
};

// What a step has to itself. The scratch is shared, since steps run one after another.
struct Flight {
  explicit Flight(const SizedProgram& sized)
      : data(sized.program, sized.limits), transfers(sized.limits, vocabulary_of(sized.program)) {}

  StepData data;
  Sampler::Transfers transfers;
  Event uploaded = make_event(), done = make_event();
  // By the step's pass, rows, sequences, runs, longest run, longest sequence, adapter tiles and
  // rounds.
  ReplayCache<std::array<int, 9>, Graph> graphs;
  Frame frame;
  // If the step runs in halves, `frame` has only the step itself.
  bool is_cut = false;
  Halves::Cut cut;
  std::optional<StepData> second_data;
  StepResult result;
};

class CudaExecutor final : public Executor {
 public:
  CudaExecutor(const SizedProgram& sized, const CudaWeights& weights, CudaKvStore& kv,
               CudaScratch& scratch, const Card& card, bool deterministic)
      : queue_(stream_.get(), card, deterministic),
        limits_(sized.limits),
        sampler_(limits_, vocabulary_of(sized.program), scratch),
        flights_(sized) {
    const Program& program = sized.program;
    const Plan sizes(program, limits_, Plan::nowhere(card));
    const BufferPlan values = sizes.place_scratch();
    if (sizes.pinned_floats)
      pinned_ = allocate_pinned(int64_t{sizeof(float)} * sizes.pinned_floats);
    if (!hosted_stacks(program).empty()) expert_stream_.emplace(program, limits_);

    const Allocations memory{.weights = weights.memory.get(),
                             .scratch = scratch.arenas[CudaScratch::kValues].get(),
                             .kv = kv.caches.get(),
                             .states = kv.states.get(),
                             .kept = reinterpret_cast<float*>(kv.kept.get()),
                             .pinned = reinterpret_cast<float*>(pinned_.get()),
                             .expert_stream = expert_stream_ ? &*expert_stream_ : nullptr,
                             .slot_words = sampler_.slot_words(),
                             .scratch_offsets = values.offsets,
                             .pages = kv.pages,
                             .card = card};
    if (Halves::suit(program, limits_, card)) {
      halves_.emplace(program, limits_, memory, queue_);
      for (Flight& flight : flights_) flight.second_data.emplace(program, limits_);
    }
    Plan plan(program, limits_, memory);
    stages_ = std::move(plan.stages);
    passes_ = plan.passes;
    const auto port = [&](Floats floats, const Value& value) {
      const Buffer& buffer = program.buffers[value.buffer];
      return Port{floats, value.width, buffer.rows, buffer.pass};
    };
    for (size_t i = 0; i < plan.inputs.size(); ++i) {
      inputs_.push_back(port(plan.inputs[i], program.inputs[i].value));
    }
    for (size_t i = 0; i < plan.outputs.size(); ++i) {
      outputs_.push_back(port(plan.outputs[i], program.outputs[i].value));
    }
    for (int pass = 0; program.logits && pass < program.passes(); ++pass) {
      logits_.push_back(port(passes_[pass].logits, *program.logits_of(pass)));
    }
  }

  ~CudaExecutor() override {
    cudaSetDevice(queue_.card().index);
    cudaStreamSynchronize(stream_.get());
  }

  void submit(const Step& step) override {
    choose_device();
    check_step(step, limits_);
    Flight& flight = flights_.start();
    upload(step, flight);
    if (expert_stream_) expert_stream_->start(flight.frame);
    for (size_t i = 0; i < inputs_.size(); ++i) write(inputs_[i], flight.frame, step.inputs[i]);

    const bool returns_logits = !logits_.empty() && step.return_logits;
    flight.result.logits.resize(returns_logits ? result_count(step) * logits_[0].width : 0);
    const Plan::Pass& pass = passes_[step.pass];
    if (flight.is_cut) {
      halves_->launch(queue_, flight.cut);
    } else if (is_worth_a_graph(flight.frame)) {
      launch_stages(flight.frame, pass.first_stage, pass.first_unbroken);
      check(cudaGraphLaunch(graph_for(flight), stream_.get()), "starting a step");
    } else {
      launch_rounds(flight, pass.first_stage);
    }

    flight.result.values.resize(outputs_.size());
    for (size_t i = 0; i < outputs_.size(); ++i)
      read(outputs_[i], flight.frame, flight.result.values[i]);
    if (step.rounds == 0) read_logits(flight, 0);
  }

  void sample(std::span<const TokenMask> masks) override {
    choose_device();
    const Flight& flight = flights_.newest();
    if (!logits_.empty() && !flight.frame.step->outputs.empty() && flight.frame.step->rounds == 0) {
      queue_.fence();
      for_each_part(flight, [&](const Frame& frame, Floats logits, int first) {
        sampler_.launch(queue_, frame, logits,
                        masks.empty() ? masks : masks.subspan(first, frame.picked.count),
                        flight.transfers, first);
      });
      if (stamps_) launch_marker(queue_);
    }
    check(cudaEventRecord(flight.done.get(), stream_.get()), "sampling");
  }

  const StepResult& wait() override {
    Flight& flight = flights_.finish();
    check(cudaEventSynchronize(flight.done.get()), "running a step");
    if (!logits_.empty())
      sampler_.collect(*flight.frame.step, flight.transfers, flight.result.outputs);
    return flight.result;
  }

  void start_profile() override {
    choose_device();
    stamps_ = allocate_device(Queue::kMaxRecorded * sizeof(uint64_t), "the profile");
    log_.clear();
    queue_.record(reinterpret_cast<uint64_t*>(stamps_.get()), &log_);
  }

  // A kernel's time runs from its inputs being ready to the next kernel's, so the times add up to
  // the step's, overlap and all.
  std::vector<KernelProfile> finish_profile() override {
    choose_device();
    queue_.record(nullptr, nullptr);
    std::vector<uint64_t> stamps(log_.size());
    check(cudaStreamSynchronize(stream_.get()), "reading the profile");
    check(cudaMemcpy(stamps.data(), stamps_.get(), stamps.size() * sizeof(uint64_t),
                     cudaMemcpyDeviceToHost),
          "reading the profile");
    stamps_.reset();
    for (Flight& flight : flights_) flight.graphs.clear();
    std::vector<KernelProfile> kernels;
    for (size_t i = 0; i + 1 < log_.size(); ++i) {
      const Work& work = log_[i];
      if (std::string_view(work.name) == kMarker) continue;
      add_to_profile(kernels, {work.name, 1, 1e-9 * static_cast<double>(stamps[i + 1] - stamps[i]),
                               work.bytes, work.operations});
    }
    return kernels;
  }

 private:
  void choose_device() const { check(cudaSetDevice(queue_.card().index), "choosing the GPU"); }

  // On a stream of its own, the description arrives while the last step still runs. A profile times
  // one kernel after another, and so takes the step whole.
  void upload(const Step& step, Flight& flight) {
    cudaStream_t stream = upload_stream_.get();
    flight.is_cut = halves_ && !stamps_ && halves_->cut(step, flight.cut);
    flight.frame = flight.is_cut ? Frame{.step = &step}
                                 : flight.data.upload(step, queue_.deterministic(), stream);
    for (int half = 0; flight.is_cut && half < 2; ++half) {
      Frame& frame = flight.cut[half].frame;
      frame = (half ? *flight.second_data : flight.data)
                  .upload(flight.cut[half].step, queue_.deterministic(), stream);
      frame.is_half = true;
    }
    check(cudaEventRecord(flight.uploaded.get(), stream), "starting a step");
    check(cudaStreamWaitEvent(stream_.get(), flight.uploaded.get()), "starting a step");
  }

  void launch_stages(const Frame& frame, size_t first, size_t end) {
    queue_.fence();
    for (const Stage& stage : std::span(stages_).subspan(first, end - first)) {
      if (const int rows = frame.rows(stage.kind).count) stage.launch(queue_, frame, rows);
    }
  }

  // A step without rounds samples later, once it has its masks.
  void launch_rounds(Flight& flight, size_t first_stage) {
    const Frame& frame = flight.frame;
    const Step& step = *frame.step;
    const auto launch_pass = [&] {
      launch_stages(frame, first_stage, passes_[step.pass].end_stage);
      if (stamps_) launch_marker(queue_);
    };
    if (step.rounds == 0) return launch_pass();
    queue_.fence();
    for (int round = 0; round < step.rounds; ++round) {
      sampler_.start_round(queue_, frame, round);
      launch_pass();
      read_logits(flight, round);
      sampler_.launch(queue_, frame, logits_[step.pass].floats, {}, flight.transfers,
                      round * frame.picked.count);
    }
    if (stamps_) launch_marker(queue_);
  }

  // Calls visit(frame, its logits, its first output) for the step, or for each half that has
  // outputs.
  template <class Visit>
  void for_each_part(const Flight& flight, Visit visit) const {
    if (!flight.is_cut) return visit(flight.frame, logits_[flight.frame.step->pass].floats, 0);
    for (int half = 0, first = 0; half < 2; first += flight.cut[half++].frame.picked.count) {
      const Frame& frame = flight.cut[half].frame;
      if (frame.picked.count > 0) visit(frame, halves_->logits(half), first);
    }
  }

  void read_logits(Flight& flight, int round) {
    if (flight.result.logits.empty()) return;
    const int width = logits_[flight.frame.step->pass].width;
    for_each_part(flight, [&](const Frame& frame, Floats logits, int first) {
      const int rows = frame.picked.count;
      float* to = flight.result.logits.data() + (int64_t{round} * rows + first) * width;
      copy_rows({to, width}, logits, width, rows, stream_.get());
    });
    queue_.fence();
  }

  // Decoding, and checking a few drafts: shapes that soon come again. A large batch changes its
  // size more often than a graph would pay for, and its step outlasts its launches anyway.
  bool is_worth_a_graph(const Frame& frame) const {
    static_assert(kSkinnyRows < kLeastDeltaChunkRows, "a graph's key knows nothing of chunks");
    const Plan::Pass& pass = passes_[frame.step->pass];
    const bool waits = frame.step->return_logits || pass.first_unbroken != pass.first_stage;
    if (frame.step->rounds > 0 && waits) return false;
    return !frame.has_spans && frame.picks_all && frame.all.count <= kMostGraphRows &&
           (frame.one_row_each || (frame.all.count <= kSkinnyRows && frame.tile_count == 0));
  }

  cudaGraphExec_t graph_for(Flight& flight) {
    const Frame& frame = flight.frame;
    if (stamps_) flight.graphs.clear();  // each profiled step stamps places of its own
    const std::array shape{frame.step->pass,
                           frame.all.count,
                           static_cast<int>(frame.step->sequences.size()),
                           frame.runs.count,
                           frame.runs.most_rows,
                           frame.longest,
                           frame.all.adapter_tile_count,
                           frame.step->rounds,
                           int{frame.step->rounds_stay}};
    const auto record = [&] {
      Capture capture(stream_.get());
      launch_rounds(flight, passes_[frame.step->pass].first_unbroken);
      return capture.finish();
    };
    return flight.graphs.find(shape, record).get();
  }

  void write(const Port& port, const Frame& frame, const std::vector<float>& values) {
    copy_rows(port.floats, {const_cast<float*>(values.data()), port.width}, port.width,
              frame.rows(port.kind).count, stream_.get());
  }

  void read(const Port& port, const Frame& frame, std::vector<float>& values) {
    const int rows = port.pass == frame.step->pass ? frame.rows(port.kind).count : 0;
    values.resize(size_t(rows) * port.width);
    if (rows > 0)
      copy_rows({values.data(), port.width}, port.floats, port.width, rows, stream_.get());
  }

  Stream stream_ = make_stream(), upload_stream_ = make_stream();
  Queue queue_;
  Limits limits_;
  Sampler sampler_;
  Flights<Flight> flights_;

  PinnedMemory pinned_;
  std::optional<ExpertStream> expert_stream_;
  std::optional<Halves> halves_;
  std::vector<Stage> stages_;
  std::vector<Port> inputs_, outputs_;
  std::vector<Plan::Pass> passes_;
  std::vector<Port> logits_;  // of each pass

  DeviceMemory stamps_;  // while profiling
  std::vector<Work> log_;
};

}  // namespace

std::unique_ptr<Executor> make_executor(const SizedProgram& sized, const CudaWeights& weights,
                                        CudaKvStore& kv, CudaScratch& scratch, const Card& card,
                                        bool deterministic) {
  return std::make_unique<CudaExecutor>(sized, weights, kv, scratch, card, deterministic);
}

}  // namespace lanner::cuda
