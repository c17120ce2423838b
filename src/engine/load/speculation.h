#pragma once

#include <memory>

#include "engine/engine.h"
#include "speculation/speculator.h"

namespace lanner {

// Gives the plan's model the draft head that the option `draft` asks for, or the plan a draft
// model. Throws if either was made for another model. Reads no weights.
void read_drafter(ModelPlan& plan, const ModelFiles& files, const EngineOptions& options);

// Null if nothing is drafted. `model_drafter` is null unless the plan has a draft model.
std::unique_ptr<Speculator> make_speculator(const ModelPlan& plan, const EngineOptions& options,
                                            std::unique_ptr<Drafter> model_drafter);

}  // namespace lanner
