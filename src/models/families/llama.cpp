// Llama 1 to 3, SmolLM2, and Mistral, whose config may give every layer a window.

#include "models/families.h"
#include "models/layers.h"

namespace lanner::models {

Value llama(Network& net) { return pre_norm_decoder(net, {}, dense_mlp); }

}  // namespace lanner::models
