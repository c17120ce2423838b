#include "engine/memory_plan.h"

#include <algorithm>

#include "base/progress.h"
#include "base/sizes.h"
#include "cache/paged_cache.h"

namespace lanner {
namespace {

constexpr int kCpuBatch = 64, kGpuBatch = 256;
// Logits are computed for this many rows at a time when a prompt is scored.
constexpr int kCpuScoringRows = 64, kGpuScoringRows = 256;
// The length assumed of sequences when one budget is split between full and windowed groups.
constexpr int kTypicalTokens = 4096;
constexpr int kMaxPoolTokens = 1 << 26;

// The largest value from `low` to `high` that passes a test which `low` passes.
template <class Test>
int largest_passing(int low, int high, const Test& passes) {
  if (passes(high)) return high;
  while (high - low > 1) {
    const int middle = low + (high - low) / 2;
    (passes(middle) ? low : high) = middle;
  }
  return low;
}

// A table of learned positions ends; rope and ALiBi go on, if badly.
int last_possible_context(const Program& program) {
  for (const Op& op : program.ops) {
    const auto* embed = std::get_if<Embed>(&op);
    if (embed && embed->by == Embed::By::Position) {
      return static_cast<int>(program.weights[embed->table].rows);
    }
  }
  return kMaxContext;
}

class Planner {
 public:
  Planner(const Model& model, const Backend& backend, const EngineOptions& options)
      : model_(model),
        backend_(backend),
        options_(options),
        device_(backend.info()),
        free_bytes_(backend.free_bytes()) {}

  MemoryPlan plan() const {
    const int wanted = options_.context > 0 ? options_.context : model_.context_length;
    if (const int most = last_possible_context(model_.program); wanted > most) {
      fail("--context {} is more than the {} positions that this model has", wanted, most);
    }
    const int least = std::min(wanted, device_.page_tokens);
    if (!fits(least)) refuse(least);
    int context = largest_passing(least, wanted, [&](int tokens) { return fits(tokens); });
    if (context < wanted) {
      context = std::max(least, context / device_.page_tokens * device_.page_tokens);
      if (options_.context > 0) refuse_context(wanted, context);
    }
    MemoryPlan plan = smallest_plan(context);
    plan.context_was_cut = context < wanted;
    enlarge_pools(plan);
    return plan;
  }

 private:
  int sequences() const {
    if (options_.max_batch > 0) return options_.max_batch;
    if (options_.workload == Workload::Single) return 1;
    return device_.host_memory ? kCpuBatch : kGpuBatch;
  }

  // With just the pages that one sequence needs to reach the end of its context.
  MemoryPlan smallest_plan(int context) const {
    MemoryPlan plan{.page_tokens = device_.page_tokens, .free_bytes = free_bytes_};
    const int chunk = options_.prefill_chunk > 0 ? options_.prefill_chunk : device_.step_rows;
    plan.chunk_rows = static_cast<int>(std::min<int64_t>(chunk, int64_t{context} * sequences()));
    const int rows = std::max(plan.chunk_rows, sequences());
    const int scoring_rows = device_.host_memory ? kCpuScoringRows : kGpuScoringRows;
    const bool always_f32 = device_.name == "reference";
    plan.limits = {
        .rows = rows,
        .sequences = sequences(),
        .outputs = std::max(sequences(), std::min(scoring_rows, rows)),
        .context = context,
        .kv_type = always_f32 ? KvType::F32 : options_.kv_type.value_or(device_.kv_type)};
    plan.footprint = backend_.footprint(model_.program, plan.limits);
    const int whole = ceil_div(context, plan.page_tokens);
    for (const CacheGroup& group : model_.program.groups) {
      const int windowed = window_pages(group.window, plan.chunk_rows, plan.page_tokens);
      plan.pages.push_back(group.window > 0 ? std::min(whole, windowed) : whole);
    }
    plan.kv_bytes = bytes_of(plan, plan.pages);
    return plan;
  }

  static int64_t bytes_of(const MemoryPlan& plan, std::span<const int> pages) {
    int64_t bytes = 0;
    for (size_t g = 0; g < pages.size(); ++g) {
      const char* what = "the KV cache";
      bytes = checked_add(bytes, checked_mul(pages[g], plan.footprint.page_bytes[g], what), what);
    }
    return bytes;
  }

  static int64_t fixed_bytes(const MemoryPlan& plan) {
    return plan.footprint.weight_bytes + plan.footprint.scratch_bytes;
  }

  // A little stays free for the driver, the tokenizer and requests.
  int64_t room(const MemoryPlan& plan) const {
    return free_bytes_ - free_bytes_ / 32 - fixed_bytes(plan);
  }

  bool fits(int context) const {
    const MemoryPlan plan = smallest_plan(context);
    return plan.kv_bytes <= room(plan) &&
           (options_.kv_memory_bytes == 0 || plan.kv_bytes <= options_.kv_memory_bytes);
  }

  int64_t kv_budget(const MemoryPlan& plan) const {
    if (options_.kv_memory_bytes > room(plan)) {
      fail("--kv-memory {} does not fit: {} has {} free, and the model takes {}",
           format_bytes(options_.kv_memory_bytes), device_.name, format_bytes(free_bytes_),
           format_bytes(fixed_bytes(plan)));
    }
    if (options_.kv_memory_bytes > 0) return options_.kv_memory_bytes;
    if (options_.workload == Workload::Single) return room(plan);
    return device_.host_memory ? room(plan) / 2 : free_bytes_ / 10 * 9 - fixed_bytes(plan);
  }

  // The pools for `tokens` tokens in all. For each sequence, a windowed group needs no more than
  // the window that it runs in and the one kept for its next turn; and the two steps in flight.
  std::vector<int> pools_for(const MemoryPlan& smallest, int tokens) const {
    const int whole = tokens / smallest.page_tokens;
    int64_t users = ceil_div(tokens, std::min(smallest.limits.context, kTypicalTokens));
    if (options_.kv_memory_bytes == 0) users = std::min<int64_t>(users, sequences());
    std::vector<int> pages = smallest.pages;
    for (size_t g = 0; g < pages.size(); ++g) {
      const int window = model_.program.groups[g].window;
      const int64_t windowed = users * 2 * window_pages(window, 0, smallest.page_tokens) +
                               ceil_div(2 * smallest.chunk_rows, smallest.page_tokens);
      const auto share = static_cast<int>(window > 0 ? std::min<int64_t>(whole, windowed) : whole);
      pages[g] = std::max(pages[g], share);
    }
    return pages;
  }

  void enlarge_pools(MemoryPlan& plan) const {
    const int64_t budget = kv_budget(plan);
    // The scheduler wants a spare page for each sequence when it admits another.
    const int64_t each = round_up(plan.limits.context, plan.page_tokens) + plan.page_tokens;
    const int64_t useful = options_.kv_memory_bytes > 0 ? kMaxPoolTokens : each * sequences();
    const int most = static_cast<int>(std::min<int64_t>(useful, kMaxPoolTokens));
    const int tokens = largest_passing(
        0, most, [&](int tried) { return bytes_of(plan, pools_for(plan, tried)) <= budget; });
    plan.pages = pools_for(plan, tokens);
    plan.kv_bytes = bytes_of(plan, plan.pages);
  }

  [[noreturn]] void refuse(int context) const {
    const MemoryPlan plan = smallest_plan(context);
    if (plan.kv_bytes <= room(plan)) {
      fail("--kv-memory {} is too small: {} tokens take {}", format_bytes(options_.kv_memory_bytes),
           context, format_bytes(plan.kv_bytes));
    }
    fail(
        "the model does not fit in memory: its weights take {} and its buffers {}, and {} has {} "
        "free; use a smaller model, or --quantize q4_k_m",
        format_bytes(plan.footprint.weight_bytes),
        format_bytes(plan.footprint.scratch_bytes + plan.kv_bytes), device_.name,
        format_bytes(free_bytes_));
  }

  [[noreturn]] void refuse_context(int wanted, int possible) const {
    const MemoryPlan plan = smallest_plan(wanted);
    const bool by_option = options_.kv_memory_bytes > 0 && options_.kv_memory_bytes < room(plan);
    fail("--context {} needs {} of KV cache, and {} {}; the most that fits is {}", wanted,
         format_bytes(plan.kv_bytes), by_option ? "--kv-memory is" : "the model leaves",
         format_bytes(by_option ? options_.kv_memory_bytes : std::max<int64_t>(room(plan), 0)),
         possible);
  }

  const Model& model_;
  const Backend& backend_;
  const EngineOptions& options_;
  DeviceInfo device_;
  int64_t free_bytes_;
};

}  // namespace

MemoryPlan plan_memory(const Model& model, const Backend& backend, const EngineOptions& options) {
  return Planner(model, backend, options).plan();
}

}  // namespace lanner
