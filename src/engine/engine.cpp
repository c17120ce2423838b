#include "engine/engine.h"

#include <future>

#include "base/log.h"
#include "base/machine.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/hub.h"
#include "checkpoint/quantize.h"
#include "engine/devices.h"
#include "engine/engine_parts.h"
#include "engine/stream_reader.h"

namespace lanner {
namespace {

// Before any download, so that a mistake in the options is reported at once.
std::unique_ptr<Backend> open_backend(const EngineOptions& options) {
  check_options(options);
  return open_device(options.device,
                     {.threads = options.threads, .deterministic = options.deterministic});
}

ModelPlan plan_files(const ModelFiles& files, std::unique_ptr<Backend> backend,
                     const EngineOptions& options) {
  Checkpoint checkpoint(files);
  if (!options.quantize.empty()) {
    const int threads = options.threads > 0 ? options.threads : usable_cores();
    checkpoint = quantized(checkpoint, options.quantize, threads);
  }
  Model model = build_model(checkpoint);
  model.program = fuse(std::move(model.program), backend->info().fusions);
  MemoryPlan memory = plan_memory(model, *backend, options);
  return {std::move(backend), std::move(model), std::move(memory)};
}

void report_context(const ModelPlan& plan) {
  const int context = plan.memory.limits.context, trained = plan.model.context_length;
  if (plan.memory.context_was_cut) {
    log_info(str("the context is cut from {} to {} tokens, to fit in memory", trained, context));
  } else if (context > trained) {
    log_warning(str("the context of {} tokens is more than the {} that the model was made for",
                    context, trained));
  }
}

CacheShape cache_shape(const ModelPlan& plan, const EngineOptions& options) {
  CacheShape shape{.page_tokens = plan.memory.page_tokens, .frugal = !options.prefix_cache};
  for (size_t g = 0; g < plan.memory.pages.size(); ++g) {
    shape.groups.push_back({plan.model.program.groups[g].window, plan.memory.pages[g]});
  }
  return shape;
}

}  // namespace

ModelPlan plan_model(const EngineOptions& options) {
  std::unique_ptr<Backend> backend = open_backend(options);
  return plan_files(ModelFiles(locate_model(options.model)), std::move(backend), options);
}

Engine::Engine(const EngineOptions& options) : Engine(options, open_backend(options)) {}

Engine::Engine(const EngineOptions& options, std::unique_ptr<Backend> backend)
    : parts_(std::make_unique<Parts>()) {
  const ModelFiles files(locate_model(options.model));
  // A large tokenizer takes as long to load as a small model's weights.
  auto text = std::async(std::launch::async, [&] {
    return std::make_unique<ModelText>(files, options.chat_template_file);
  });
  const ModelPlan& plan = parts_->plan = plan_files(files, std::move(backend), options);
  const MemoryPlan& memory = plan.memory;
  report_context(plan);
  parts_->device = plan.backend->info();
  auto executor = plan.backend->compile(plan.model.program, memory.limits, memory.pages);

  parts_->text = text.get();
  parts_->job_maker =
      std::make_unique<JobMaker>(*parts_->text, plan.model.vocabulary_size, memory.limits);
  const SchedulerOptions scheduler{.limits = memory.limits,
                                   .cache = cache_shape(plan, options),
                                   .chunk_rows = memory.chunk_rows,
                                   .prefix_cache = options.prefix_cache};
  parts_->loop = std::make_unique<Loop>(std::move(executor),
                                        LoopOptions{.scheduler = scheduler,
                                                    .max_waiting = options.max_waiting,
                                                    .overlap = !parts_->device.host_memory});
}

Engine::~Engine() = default;

Stream Engine::submit(Request request) {
  std::shared_ptr<Job> job = parts_->job_maker->make(std::move(request));
  auto reader = std::make_unique<Stream::Reader>(*parts_->loop, job);
  parts_->loop->submit(std::move(job));
  return Stream(std::move(reader));
}

bool Engine::drain(std::chrono::milliseconds timeout) { return parts_->loop->drain(timeout); }
void Engine::cancel_all() { parts_->loop->cancel_all(); }
bool Engine::healthy() const { return parts_->loop->healthy(); }
Statistics Engine::statistics() const { return parts_->loop->statistics(); }

const ModelText& Engine::text() const { return *parts_->text; }
const Model& Engine::model() const { return parts_->plan.model; }
const MemoryPlan& Engine::memory() const { return parts_->plan.memory; }
const DeviceInfo& Engine::device() const { return parts_->device; }

}  // namespace lanner
