#pragma once

#include "models/network.h"

// Each writes a whole model, from tokens to logits, and returns the logits; or if the config has a
// "retrieval" section, the pooled rows or their scores.

namespace lanner::models {

Value bert(Network& net);
Value bloom(Network& net);
Value gemma2(Network& net);
Value gemma3(Network& net);
Value gemma4(Network& net);
Value gpt2(Network& net);
Value gpt_oss(Network& net);
Value llama(Network& net);
Value qwen2(Network& net);
Value qwen3(Network& net);
Value qwen3_5(Network& net);
Value qwen3_moe(Network& net);

}  // namespace lanner::models
