// Qwen3: Llama with a norm on each query and key.

#include "models/families.h"
#include "models/layers.h"

namespace lanner::models {

Value qwen3(Network& net) { return pre_norm_decoder(net, {.head_norms = true}, dense_mlp); }

}  // namespace lanner::models
