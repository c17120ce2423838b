#include "engine/load/memory_plan.h"

#include <algorithm>
#include <bit>
#include <iterator>

#include "backends/common/switches.h"
#include "base/option_name.h"
#include "base/progress.h"
#include "base/sizes.h"
#include "cache/paged_cache.h"
#include "engine/load/devices.h"
#include "program/table_size.h"

namespace lanner {
namespace {

constexpr int kCpuBatch = 64, kGpuBatch = 256;
// A card takes a larger batch while the working memory stays a small part of what the weights
// leave.
constexpr int kLargestGpuBatch = 1024, kLeftBytesPerScratchByte = 16;
// Logits are computed for this many rows at a time when a prompt is scored.
constexpr int kCpuScoringRows = 64, kGpuScoringRows = 256;
// The length assumed of sequences when one budget is split between full and windowed groups.
constexpr int kTypicalTokens = 4096;
constexpr int kMaxPoolTokens = 1 << 26;
// A sequence's state slots: the one that it writes, and snapshots after its messages and its reply.
constexpr int kSlotsOfASequence = 3;
// Snapshots for system prompts and long prompts, and the fewest with which a chat can resume.
constexpr int kSharedSnapshots = 6, kMinSnapshots = 2;
constexpr int kDraftingSequences = 4;  // how many can have a state slot for each row of a draft
constexpr int kMinDraftSlots = 3;
constexpr int kLongDraftTokens = 15, kShortDraftTokens = 7;

// A model that shares its device has a longer default context only where that takes little of it.
constexpr int kSharedContext = 32768, kRoomPerSharedContext = 4;
constexpr int kSharedStateSlots = 16;  // other models make room for so many

// `pages` has those of the model's groups, and then those of the draft's.
void deal_pages(MemoryPlan& plan, std::vector<int> pages, size_t model_groups) {
  plan.draft_pages.assign(pages.begin() + static_cast<ptrdiff_t>(model_groups), pages.end());
  pages.resize(model_groups);
  plan.pages = std::move(pages);
}

// Finds by bisection the largest value from `low` to `high` that passes. `low` must pass.
template <class Test>
int largest_passing(int low, int high, const Test& passes) {
  if (passes(high)) return high;
  while (high - low > 1) {
    const int middle = low + (high - low) / 2;
    (passes(middle) ? low : high) = middle;
  }
  return low;
}

// Only a table of learned positions limits the context. Rope and ALiBi accept any position.
int last_possible_context(const Program& program) {
  return table_size(program, Embed::By::Position).value_or(kMaxContext);
}

class Planner {
 public:
  Planner(const Model& model, const Placement& placement, const EngineOptions& options,
          const Model* draft)
      : model_(model),
        draft_(draft),
        placement_(placement),
        options_(options),
        device_(placement.info()),
        free_bytes_(placement.free_bytes()),
        host_free_bytes_(free_bytes_beside_gpu()),
        groups_(model.program.groups) {
    if (draft) std::ranges::copy(draft->program.groups, std::back_inserter(groups_));
  }

  MemoryPlan plan() {
    const int wanted = options_.context > 0 ? options_.context : default_context();
    if (const int most = last_possible_context(model_.program); wanted > most) {
      fail("{} is more than the {} positions that this model has",
           option_setting("context", wanted), most);
    }
    if (const int most = draft_ ? last_possible_context(draft_->program) : wanted; wanted > most) {
      fail("the draft model has only {} positions; use {}", most, option_setting("context", most));
    }
    const int least = std::min(wanted, device_.page_tokens);
    if (!fits(least)) refuse(least);
    // The faster, wider layouts of weights are used only if they cost no context.
    compact_weights_ = is_switched_on("LANNER_COMPACT_WEIGHTS");
    if (!fits(wanted) || options_.kv_memory_bytes > room(smallest_plan(wanted))) {
      compact_weights_ = true;
    }
    enlarge_batch(wanted);
    int context = largest_passing(least, wanted, [&](int tokens) { return fits(tokens); });
    if (context < wanted) {
      context = std::max(least, context / device_.page_tokens * device_.page_tokens);
      if (options_.context > 0) refuse_context(wanted, context);
    }
    MemoryPlan plan = smallest_plan(context);
    plan.context_was_cut = context < wanted;
    plan.least_pages = plan.pages;
    enlarge_pools(plan);
    note_bounds(plan);
    deal_pages(plan, plan.pages, model_.program.groups.size());
    return plan;
  }

  bool leaves_room() const {
    const int typical = std::min(model_.context_length, kTypicalTokens);
    const MemoryPlan plan = smallest_plan(options_.context > 0 ? options_.context : typical);
    return (options_.kv_memory_bytes > 0 ? options_.kv_memory_bytes : plan.kv_bytes) <= room(plan);
  }

 private:
  // Halving keeps it the same from one start to the next, when the free memory differs a little.
  int default_context() const {
    int context = model_.context_length;
    while (options_.workload == Workload::Shared && context > kSharedContext) {
      const MemoryPlan plan = smallest_plan(context);
      if (plan.footprint.cache_bytes(plan.pages, 0) <= room(plan) / kRoomPerSharedContext) break;
      context = static_cast<int>(std::bit_floor(context - 1U));
    }
    return context;
  }

  // A cache whose size was given keeps it.
  void note_bounds(MemoryPlan& plan) const {
    plan.most_pages = plan.pages;
    int slots = plan.limits.state_slots;
    if (options_.kv_memory_bytes > 0) {
      plan.least_pages = plan.pages;
    } else {
      slots = std::min(slots, options_.max_batch + kSharedStateSlots);
    }
    plan.least_kv_bytes = bytes_of(plan, plan.least_pages);
    const int64_t bytes =
        fixed_bytes(plan) +
        std::max(plan.footprint.cache_bytes(plan.least_pages, slots), options_.kv_memory_bytes);
    plan.least_free_bytes = bytes + bytes / 24;  // a little more than room() keeps free
  }

  bool uses_host_memory() const { return device_.host_memory || device_.integrated; }

  // For the CPU's part of the model. An integrated GPU takes its share from the same memory.
  int64_t free_bytes_beside_gpu() const {
    if (!placement_.offloaded) return 0;
    const int64_t taken = device_.integrated ? free_bytes_ : 0;
    return std::max<int64_t>(placement_.cpu->free_bytes() - taken, 0);
  }

  int sequences() const {
    if (options_.max_batch > 0) return options_.max_batch;
    if (options_.workload == Workload::Single && model_.task == Task::Generate) return 1;
    return uses_host_memory() ? kCpuBatch : gpu_batch_;
  }

  // Only with memory to spare, so that the batch never shortens the context.
  void enlarge_batch(int context) {
    if (placement_.offloaded || options_.workload == Workload::Shared) return;
    for (gpu_batch_ = kLargestGpuBatch; gpu_batch_ > kGpuBatch; gpu_batch_ /= 2) {
      if (sequences() != gpu_batch_) continue;
      const Footprint footprint = smallest_plan(context).footprint;
      const int64_t left_bytes = free_bytes_ - footprint.weight_bytes;
      if (footprint.scratch_bytes() * kLeftBytesPerScratchByte <= left_bytes && fits(context))
        return;
    }
  }

  int draft_tokens() const {
    if (options_.draft == kNoDraft || model_.task != Task::Generate) return 0;
    if (options_.draft_tokens > 0) return options_.draft_tokens;
    // Each row of a recurrent model's draft takes a state slot.
    return draft_ || !model_.program.states.empty() ? kShortDraftTokens : kLongDraftTokens;
  }

  // A draft model has a cache of its own, for as many tokens and states.
  Footprint footprint(const Limits& limits) const {
    Footprint both = placement_.footprint(model_.program, limits);
    if (draft_) both.add(placement_.device->size(draft_->program, limits).footprint);
    return both;
  }

  // The plan with only the pages that one sequence needs to reach the end of its context.
  MemoryPlan smallest_plan(int context) const {
    MemoryPlan plan{.page_tokens = device_.page_tokens, .free_bytes = free_bytes_};
    const int chunk = options_.prefill_chunk > 0 ? options_.prefill_chunk : device_.step_rows;
    plan.chunk_rows = static_cast<int>(std::min<int64_t>(chunk, int64_t{context} * sequences()));
    plan.draft_tokens = draft_tokens();
    const int block_rows = model_.head ? model_.head->block_rows : 0;
    const int rows = std::max({plan.chunk_rows, block_rows, sequences() + plan.draft_tokens,
                               model_.whole_inputs ? context : 0});
    const int scoring_rows = device_.host_memory ? kCpuScoringRows : kGpuScoringRows;
    const bool always_f32 = device_.name == "reference";
    plan.limits = {
        .rows = rows + model_.whole_span_rows,
        .sequences = sequences(),
        .outputs = std::max(sequences() + plan.draft_tokens, std::min(scoring_rows, rows)),
        .context = context,
        .kv_type = always_f32 ? KvType::F32 : options_.kv_type.value_or(device_.kv_type),
        .compact_weights = compact_weights_};
    plan.footprint = footprint(plan.limits);
    if (placement_.offloaded) {
      plan.host = {placement_.offloaded->cpu_footprint(plan.limits), 0, host_free_bytes_};
    }
    const int own_rows =
        std::max({plan.chunk_rows + model_.whole_span_rows, plan.draft_tokens + 1, block_rows});
    const int whole = ceil_div(context, plan.page_tokens);
    for (const CacheGroup& group : groups_) {
      const int windowed = window_pages(group.window, own_rows, plan.page_tokens);
      plan.pages.push_back(group.window > 0 ? std::min(whole, windowed) : whole);
    }
    if (plan.footprint.state_bytes > 0) add_state_slots(plan);
    count_cache_bytes(plan);
    return plan;
  }

  // State slots take up to half of the cache's budget. The batch shrinks to the slots that fit,
  // unless the options set it.
  void add_state_slots(MemoryPlan& plan) const {
    const bool snapshots = options_.prefix_cache;
    const bool asks_for_drafts = !options_.has_auto_draft() || model_.head;
    const int least = std::max(options_.max_batch, 1) + (snapshots ? kMinSnapshots : 0) +
                      (asks_for_drafts ? std::min(plan.draft_tokens, kMinDraftSlots) : 0);
    const int wanted = sequences() * (snapshots ? kSlotsOfASequence : 1) + kSharedSnapshots +
                       std::min(sequences(), kDraftingSequences) * plan.draft_tokens;
    int64_t bytes = kv_budget(plan) / 2;
    if (options_.context > 0)
      bytes = std::min(bytes, kv_ceiling(plan) - bytes_of(plan, plan.pages));
    int64_t fitting = bytes / plan.footprint.state_bytes;
    if (plan.host && plan.host->footprint.state_bytes > 0) {
      fitting = std::min(fitting, host_room(plan) / 4 / plan.host->footprint.state_bytes);
    }
    const auto slots = static_cast<int>(std::clamp<int64_t>(fitting, least, wanted));
    plan.limits.state_slots = slots;
    if (options_.max_batch == 0) {
      plan.limits.sequences = std::min(sequences(), snapshots ? slots * 2 / 3 : slots);
    }
    plan.footprint = footprint(plan.limits);
  }

  static int64_t bytes_of(const MemoryPlan& plan, std::span<const int> pages) {
    return plan.footprint.cache_bytes(pages, plan.limits.state_slots);
  }

  static int64_t host_bytes_of(const MemoryPlan& plan, std::span<const int> pages) {
    return plan.host ? plan.host->footprint.cache_bytes(pages, plan.limits.state_slots) : 0;
  }

  static void count_cache_bytes(MemoryPlan& plan) {
    plan.kv_bytes = bytes_of(plan, plan.pages);
    if (plan.host) plan.host->kv_bytes = host_bytes_of(plan, plan.pages);
  }

  static int64_t fixed_bytes(const MemoryPlan& plan) {
    return plan.footprint.weight_bytes + plan.footprint.scratch_bytes();
  }

  // A little stays free for the driver, the tokenizer and requests.
  int64_t room(const MemoryPlan& plan) const {
    return free_bytes_ - free_bytes_ / 32 - fixed_bytes(plan);
  }

  static int64_t host_room(const MemoryPlan& plan) {
    if (!plan.host) return 0;
    const auto& [footprint, kv_bytes, free_bytes] = *plan.host;
    return free_bytes - free_bytes / 32 - footprint.weight_bytes - footprint.scratch_bytes();
  }

  static bool host_fits(const MemoryPlan& plan) {
    return !plan.host || plan.host->kv_bytes <= host_room(plan);
  }

  int64_t kv_ceiling(const MemoryPlan& plan) const {
    return options_.kv_memory_bytes > 0 ? std::min(options_.kv_memory_bytes, room(plan))
                                        : room(plan);
  }

  bool fits(int context) const {
    const MemoryPlan plan = smallest_plan(context);
    return plan.kv_bytes <= kv_ceiling(plan) && host_fits(plan);
  }

  int64_t kv_budget(const MemoryPlan& plan) const {
    if (options_.kv_memory_bytes > 0 || options_.workload == Workload::Single) {
      return kv_ceiling(plan);
    }
    const bool takes_half = uses_host_memory() || options_.workload == Workload::Shared;
    return takes_half ? room(plan) / 2 : free_bytes_ / 10 * 9 - fixed_bytes(plan);
  }

  // The pages of each group, for `tokens` tokens in all. A windowed group needs at most two windows
  // a sequence (the running one, and one kept for its next turn), and two chunks for the steps in
  // flight.
  std::vector<int> pools_for(const MemoryPlan& smallest, int tokens) const {
    const int whole = tokens / smallest.page_tokens;
    int64_t users = ceil_div(tokens, std::min(smallest.limits.context, kTypicalTokens));
    if (options_.kv_memory_bytes == 0) users = std::min<int64_t>(users, smallest.limits.sequences);
    std::vector<int> pages = smallest.pages;
    for (size_t g = 0; g < pages.size(); ++g) {
      const int window = groups_[g].window;
      const int64_t windowed = users * 2 * window_pages(window, 0, smallest.page_tokens) +
                               ceil_div(2 * smallest.chunk_rows, smallest.page_tokens);
      const auto share = static_cast<int>(window > 0 ? std::min<int64_t>(whole, windowed) : whole);
      pages[g] = std::max(pages[g], share);
    }
    return pages;
  }

  void enlarge_pools(MemoryPlan& plan) const {
    if (options_.kv_memory_bytes > room(plan)) {
      fail("{} does not fit: {} has {} free, and the model takes {}", kv_memory_setting(),
           device_.name, format_bytes(free_bytes_), format_bytes(fixed_bytes(plan)));
    }
    const int64_t budget = kv_budget(plan);
    // The scheduler wants a spare page for each sequence when it admits another.
    const int64_t each = round_up(plan.limits.context, plan.page_tokens) + plan.page_tokens;
    const int64_t useful =
        options_.kv_memory_bytes > 0 ? kMaxPoolTokens : each * plan.limits.sequences;
    const int most = static_cast<int>(std::min<int64_t>(useful, kMaxPoolTokens));
    const int tokens = largest_passing(0, most, [&](int tried) {
      const std::vector<int> pages = pools_for(plan, tried);
      return bytes_of(plan, pages) <= budget && host_bytes_of(plan, pages) <= host_room(plan) / 2;
    });
    plan.pages = pools_for(plan, tokens);
    count_cache_bytes(plan);
  }

  std::string kv_memory_setting() const {
    return str("{} {}", option_name("kv_memory"), format_bytes(options_.kv_memory_bytes));
  }

  [[noreturn]] void refuse(int context) const {
    const MemoryPlan plan = smallest_plan(context);
    if (!host_fits(plan)) {
      const Footprint& rest = plan.host->footprint;
      fail(
          "the model does not fit in memory: what {} cannot hold takes {}, and the CPU has {} "
          "free; use a smaller model, or {}",
          device_.name,
          format_bytes(rest.weight_bytes + rest.scratch_bytes() + plan.host->kv_bytes),
          format_bytes(host_free_bytes_), option_setting("quantize", "q4_k_m"));
    }
    const int64_t state_bytes = plan.footprint.state_bytes;
    if (state_bytes > 0 && options_.max_batch > 1) {
      const int64_t too_many = ceil_div(plan.kv_bytes - kv_ceiling(plan), state_bytes);
      if (too_many < options_.max_batch) {
        fail(
            "{} does not fit, at {} of recurrent state for each sequence; the most "
            "that fits is {}",
            option_setting("max_batch", options_.max_batch), format_bytes(state_bytes),
            options_.max_batch - too_many);
      }
    }
    if (plan.kv_bytes <= room(plan)) {
      fail("{} is too small: {} tokens take {}", kv_memory_setting(), context,
           format_bytes(plan.kv_bytes));
    }
    if (placement_.offloaded) {
      const bool by_option = placement_.device->budget().left_bytes() == free_bytes_;
      const int64_t needed = fixed_bytes(plan) + plan.kv_bytes;
      fail("even one layer of the model takes {} of {}, and {} is {}; use {}",
           format_bytes(needed + needed / 31 + (by_option ? driver_bytes(device_) : 0)),
           device_.name, by_option ? option_name("gpu_memory") : "what is free",
           format_bytes(by_option ? options_.gpu_memory_bytes : free_bytes_),
           option_setting("device", "cpu"));
    }
    fail(
        "the model does not fit in memory: its weights take {} and its buffers {}, and {} has {} "
        "free; use a smaller model, or {}",
        format_bytes(plan.footprint.weight_bytes),
        format_bytes(plan.footprint.scratch_bytes() + plan.kv_bytes), device_.name,
        format_bytes(free_bytes_), option_setting("quantize", "q4_k_m"));
  }

  [[noreturn]] void refuse_context(int wanted, int possible) const {
    const MemoryPlan plan = smallest_plan(wanted);
    if (!host_fits(plan)) {
      fail(
          "{} needs {} of KV cache on the CPU, where the model leaves {}; the most that "
          "fits is {}",
          option_setting("context", wanted), format_bytes(plan.host->kv_bytes),
          format_bytes(host_room(plan)), possible);
    }
    const bool by_option = options_.kv_memory_bytes > 0 && options_.kv_memory_bytes < room(plan);
    fail("{} needs {} of KV cache, and {} {}; the most that fits is {}",
         option_setting("context", wanted), format_bytes(plan.kv_bytes),
         by_option ? option_name("kv_memory") + " is" : "the model leaves",
         format_bytes(by_option ? options_.kv_memory_bytes : std::max<int64_t>(room(plan), 0)),
         possible);
  }

  const Model& model_;
  const Model* draft_;
  const Placement& placement_;
  const EngineOptions& options_;
  DeviceInfo device_;
  int64_t free_bytes_, host_free_bytes_;
  std::vector<CacheGroup> groups_;  // the model's, then the draft's
  int gpu_batch_ = kGpuBatch;
  bool compact_weights_ = true;
};

}  // namespace

MemoryPlan plan_memory(const Model& model, const Placement& placement, const EngineOptions& options,
                       const Model* draft) {
  return Planner(model, placement, options, draft).plan();
}

void resize_planned_cache(MemoryPlan& plan, int64_t bytes) {
  const int slots = plan.limits.state_slots;
  const int64_t range = plan.footprint.cache_bytes(plan.most_pages, slots) - plan.least_kv_bytes;
  const double share = std::clamp(static_cast<double>(bytes - plan.least_kv_bytes) /
                                      static_cast<double>(std::max<int64_t>(range, 1)),
                                  0.0, 1.0);
  std::vector<int> pages = plan.least_pages;
  for (size_t g = 0; g < pages.size(); ++g) {
    pages[g] += static_cast<int>(share * (plan.most_pages[g] - pages[g]));
  }
  plan.kv_bytes = plan.footprint.cache_bytes(pages, slots);
  if (plan.host) plan.host->kv_bytes = plan.host->footprint.cache_bytes(pages, slots);
  deal_pages(plan, std::move(pages), plan.pages.size());
}

bool leaves_room(const Model& model, const Placement& placement, const EngineOptions& options,
                 const Model* draft) {
  return Planner(model, placement, options, draft).leaves_room();
}

}  // namespace lanner
