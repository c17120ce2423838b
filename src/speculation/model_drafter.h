#pragma once

#include <memory>

#include "scheduler/scheduler.h"
#include "speculation/drafter.h"

namespace lanner {

// Two models with the same tokens may pad their logits to different widths.
struct Vocabularies {
  int target, draft;
};

// Guesses with a small model, which has a scheduler and a cache of its own. It samples with each
// sequence's own noise, so where the two models agree on the odds they pick the same token.
std::unique_ptr<Drafter> make_model_drafter(std::unique_ptr<Executor> executor,
                                            const SchedulerOptions& options,
                                            Vocabularies vocabularies);

}  // namespace lanner
