#pragma once

#include <memory>

#include "speculation/drafter.h"

namespace lanner {

// Guesses that a sequence's last tokens go on as they did earlier in its prompt or output.
std::unique_ptr<Drafter> make_ngram_drafter();

}  // namespace lanner
