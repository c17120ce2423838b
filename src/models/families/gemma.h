#pragma once

#include "models/layers.h"

// What the Gemma generations share.

namespace lanner::models {

Value gemma_embedding(Network& net);
Activation gemma_activation(const Config& config);
// The final norm, the head and its softcap.
Value gemma_logits(Network& net, Value x);

}  // namespace lanner::models
