// How an Engine is put together.

#include <future>
#include <limits>
#include <mutex>

#include "backends/common/host_memory.h"
#include "base/log.h"
#include "engine/engine_parts.h"
#include "engine/load/speculation.h"
#include "engine/stored/keeper_loading.h"
#include "hub/hub.h"
#include "speculation/model_drafter.h"

namespace lanner {
namespace {

// Held from an engine's look at the free memory until it has reserved its part, so that engines
// that load at the same time do not plan with the same bytes.
std::mutex planning_mutex;

// Recent images are kept as tiles and as rows, each in this share of what one request may hold.
constexpr int64_t kRequestBytesPerImageByte = 4, kMostKeptImageBytes = int64_t{1} << 30;

void report_offload(const ModelPlan& plan) {
  if (!plan.placement.offloaded) return;
  log_info(str("the model does not fit on {}, so the CPU keeps {}", plan.placement.info().name,
               describe(plan.model.program, plan.placement.offloaded->offload())));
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

// In an encoder a token's keys depend on the tokens after it, so no prefix can be reused.
bool reuses_prefixes(const ModelPlan& plan, const EngineOptions& options) {
  return options.prefix_cache && !plan.model.whole_inputs;
}

// For the model or for its draft, each of which has a cache of its own.
SchedulerOptions scheduler_options(const ModelPlan& plan, const Program& program,
                                   std::span<const int> pages, const EngineOptions& options) {
  const MemoryPlan& memory = plan.memory;
  CacheShape cache{.page_tokens = memory.page_tokens,
                   .state_slots = program.states.empty() ? 0 : memory.limits.state_slots};
  for (size_t group = 0; group < pages.size(); ++group) {
    cache.groups.push_back({program.groups[group].window, pages[group]});
  }
  return {.limits = memory.limits,
          .cache = std::move(cache),
          .chunk_rows = memory.chunk_rows,
          .prefix_cache = reuses_prefixes(plan, options),
          .whole_prompts = plan.model.whole_inputs,
          .whole_span_rows = plan.model.whole_span_rows};
}

struct Executors {
  std::unique_ptr<Executor> model, draft, tower;
};

// The draft model runs between the model's steps, so the two share one scratch. A resized cache
// comes here again, so this must load all that `held` holds.
Executors load_executors(const ModelPlan& plan, ModelMemory& held) {
  const MemoryPlan& memory = plan.memory;
  Device& device = *plan.placement.device;
  ScratchSpace& scratch = held.add_scratch(device, memory.footprint.scratch);
  Executors executors{
      plan.placement.load(plan.model.program, memory.limits, memory.pages, held, scratch)};
  if (plan.draft) {
    executors.draft = held.load(device, device.size(plan.draft->program, memory.limits),
                                memory.draft_pages, scratch);
  }
  executors.tower = load_tower(plan, held);
  return executors;
}

Executors plan_and_load(ModelPlan& plan, const EngineOptions& options, ModelMemory& held) {
  const std::lock_guard lock(planning_mutex);
  fit_to_memory(plan, options);
  report_offload(plan);
  report_context(plan);
  return load_executors(plan, held);
}

int64_t kept_image_bytes(const Engine::Parts& parts) {
  if (!parts.options.prefix_cache) return 0;
  return std::min(parts.request_memory->most_for_one() / kRequestBytesPerImageByte,
                  kMostKeptImageBytes);
}

// Makes all that depends on the executors, or on the size of the cache.
void start_loop(Engine::Parts& parts, Executors executors) {
  const ModelPlan& plan = parts.plan;
  const EngineOptions& options = parts.options;
  const MemoryPlan& memory = plan.memory;
  // A Retriever limits its requests, each of which has many sequences.
  const int max_waiting = parts.retrieval ? std::numeric_limits<int>::max() : options.max_waiting;
  const SchedulerOptions scheduler =
      scheduler_options(plan, plan.model.program, memory.pages, options);
  parts.keeper = make_prefix_keeper(parts.page_store, parts.files_stamp, plan, options,
                                    scheduler.cache, parts.held.first_kv());
  std::unique_ptr<Drafter> drafter;
  if (plan.draft) {
    drafter = make_model_drafter(
        std::move(executors.draft),
        scheduler_options(plan, plan.draft->program, memory.draft_pages, options),
        {.target = plan.model.vocabulary_size, .draft = plan.draft->vocabulary_size});
  }
  auto speculator = make_speculator(plan, options, std::move(drafter));
  std::unique_ptr<ImageEncoder> encoder;
  if (plan.tower) {
    encoder =
        std::make_unique<ImageEncoder>(plan.model.tower, std::move(executors.tower),
                                       EncoderOptions{.pages = plan.tower->pages,
                                                      .has_own_thread = plan.tower->cpu != nullptr,
                                                      .kept_bytes = kept_image_bytes(parts)});
  }
  parts.loop =
      std::make_unique<Loop>(std::move(executors.model), std::move(speculator), std::move(encoder),
                             LoopOptions{.scheduler = scheduler,
                                         .max_waiting = max_waiting,
                                         .overlap = !parts.device.host_memory && !memory.host,
                                         .keeper = parts.keeper.get()});
  if (parts.retrieval) {
    parts.retriever =
        std::make_unique<Retriever>(*parts.retrieval, plan, *parts.text, parts.adapters,
                                    *parts.loop, *parts.request_memory, options.max_waiting);
  }
}

}  // namespace

Engine::Engine(const EngineOptions& options) : Engine(options, open_devices(options)) {}

Engine::Engine(const EngineOptions& options, std::unique_ptr<Device> device)
    : Engine(options, Placement{std::move(device)}) {}

Engine::Engine(const EngineOptions& options, Placement devices)
    : parts_(std::make_unique<Parts>(ModelPlan{std::move(devices)}, options)) {
  parts_->page_store = PageStore::open(options);
  const std::filesystem::path path = locate_model(options.model);
  if (parts_->page_store) parts_->files_stamp = stamp_of_files(path, options);
  const ModelFiles files(path);
  // The tokenizer loads on another thread, since a large one takes as long as a small model does.
  auto text = std::async(std::launch::async, [&] {
    return std::make_unique<ModelText>(files, options.chat_template_file);
  });
  ModelPlan& plan = parts_->plan;
  read_models(plan, files, options);
  std::future<AdapterSet> adapters;
  if (!options.adapters.empty()) {
    adapters = std::async(std::launch::async, [&options, program = plan.model.program] {
      return AdapterSet(program, options);
    });
  }
  Executors executors = plan_and_load(plan, options, parts_->held);
  const MemoryPlan& memory = plan.memory;
  parts_->device = plan.placement.info();

  parts_->text = text.get();
  if (adapters.valid()) parts_->adapters = adapters.get();
  introduce_tower(plan.model, *parts_->text);
  // Requests live in the host's memory that the loaded model and its full cache leave.
  parts_->request_memory = std::make_unique<MemoryBudget>(
      parts_->device.host_memory ? plan.placement.device->free_bytes() : free_host_bytes());
  if (plan.model.task == Task::Generate) {
    parts_->job_maker = std::make_unique<JobMaker>(
        *parts_->text, parts_->adapters, plan.model.vocabulary_size, memory.limits,
        *parts_->request_memory, TilerOptions{kept_image_bytes(*parts_), options.prefix_cache});
  } else {
    parts_->retrieval = read_retrieval_config(files).value();
  }
  start_loop(*parts_, std::move(executors));
}

void Engine::resize_cache(int64_t bytes) {
  const std::lock_guard lock(planning_mutex);
  parts_->retriever.reset();
  parts_->loop.reset();
  parts_->keeper.reset();
  parts_->held.keep_only_weights();
  resize_planned_cache(parts_->plan.memory, bytes);
  start_loop(*parts_, load_executors(parts_->plan, parts_->held));
}

}  // namespace lanner
