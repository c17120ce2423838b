// Qwen2 and 2.5: Llama with biases on queries, keys and values.

#include "models/families.h"
#include "models/layers.h"

namespace lanner::models {

Value qwen2(Network& net) {
  return pre_norm_decoder(net, {.qkv_bias = Bias::Yes, .output_bias = Bias::No}, dense_mlp);
}

}  // namespace lanner::models
