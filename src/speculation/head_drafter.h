#pragma once

#include <memory>

#include "program/draft_head.h"
#include "speculation/drafter.h"

namespace lanner {

// The times of a head's two draft passes, of which a step that decodes one sequence takes 1.
struct PassCosts {
  double whole, frequent;
};

// Guesses with the draft passes of the model's own executor. A guess goes to the next step on the
// device, so the host only waits for the last. It samples with each sequence's own noise.
std::unique_ptr<Drafter> make_head_drafter(DraftHead head, const PassCosts& costs);

}  // namespace lanner
