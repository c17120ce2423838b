#pragma once

#include <memory>

#include "program/draft_head.h"
#include "speculation/drafter.h"

namespace lanner {

// The times of a head's two draft passes, of which a step that decodes one sequence takes 1.
struct PassCosts {
  double whole, frequent;
};

// Guesses with a draft pass of the model's own executor, in one step for all of a draft. It samples
// with each sequence's own noise.
std::unique_ptr<Drafter> make_head_drafter(DraftHead head, const PassCosts& costs);

}  // namespace lanner
