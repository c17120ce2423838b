#include "backends/cuda/owners.h"

#include "backends/cuda/halves.h"
#include "backends/cuda/offload/expert_stream.h"
#include "backends/cuda/plan/plan.h"
#include "backends/cuda/sampler.h"

namespace lanner::cuda {
namespace {

constexpr int64_t kBytesForGraphsAndCode = 256 << 20;

}  // namespace

// Every plan of one program gives its weights the same places.
CudaWeights::CudaWeights(const SizedProgram& sized, const Card& card)
    : memory(allocate_device(sized.footprint.weight_bytes, "weights")) {
  Allocations only_weights = Plan::nowhere(card);
  only_weights.weights = memory.get();
  Plan(sized.program, sized.limits, only_weights).weights().upload(card);
}

CudaKvStore::CudaKvStore(const SizedProgram& sized, std::span<const int> page_counts,
                         const Card& card)
    : pages(page_counts.begin(), page_counts.end()),
      states(allocate_device(sized.footprint.state_bytes * sized.limits.state_slots,
                             "recurrent state")),
      card_(card) {
  const KeptLayout layout(sized.program, sized.limits, kPageTokens);
  const int64_t kept_bytes = layout.places(pages) * layout.row_bytes();
  const int64_t kept_with_pages = kept_bytes - layout.ring_bytes();
  caches = allocate_device(sized.footprint.cache_bytes(pages, 0) - kept_with_pages, "KV cache");
  kept = allocate_device(kept_bytes, "a draft head's rows");

  Allocations only_pages = Plan::nowhere(card);
  only_pages.kv = caches.get();
  only_pages.states = states.get();
  only_pages.pages = pages;
  strips_ = Plan(sized.program, sized.limits, only_pages).strips;
  for (int group = 0; group < std::ssize(pages); ++group) {
    const int32_t place = layout.place_of_page(group, 0);
    if (place == RowPlaces::kNowhere) continue;
    strips_.push_back({group, kept.get() + place * layout.row_bytes(), layout.row_bytes()});
  }
}

CudaScratch::CudaScratch(const ScratchSize& size) {
  for (const int64_t bytes : size.arenas) {
    arenas.push_back(allocate_device(bytes, "working memory"));
  }
}

Footprint footprint_of(const Program& program, const Limits& limits, const Card& card) {
  const Plan plan(program, limits, Plan::nowhere(card));
  const int vocabulary = vocabulary_of(program);
  const bool halves = Halves::suit(program, limits, card);
  const int64_t value_bytes = std::max(plan.place_scratch().bytes,
                                       halves ? Halves::scratch_bytes(program, limits, card) : 0);
  Footprint footprint{.weight_bytes = plan.weights().bytes(),
                      .scratch = {{value_bytes, Sampler::working_bytes(limits, vocabulary),
                                   Sampler::count_bytes(limits, vocabulary)}},
                      .executor_bytes = (halves ? 4 : 2) * StepData::capacity(program, limits) +
                                        kBytesForGraphsAndCode +
                                        ExpertStream::device_bytes(program, limits),
                      .page_bytes = std::vector<int64_t>(program.groups.size()),
                      .state_bytes = plan.state_bytes};
  for (const Cache& cache : program.caches) {
    footprint.page_bytes[cache.group] += page_bytes(cache, limits.kv_type);
  }
  KeptLayout(program, limits, kPageTokens).add_to(footprint);
  return footprint;
}

}  // namespace lanner::cuda
