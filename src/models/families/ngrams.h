// Qwen4's n-gram embeddings. Their table has hundreds of millions of rows and stays in its file:
// whatever the device, the host reads a token's few rows in the middle of each pass.
#pragma once

#include "models/family.h"
#include "models/network.h"

namespace lanner::models {

// The tables of all the layers that have one, one after another.
inline constexpr const char* kNgramTable = "ngram_embedding.weight";

// The rows of each head, side by side, for the `index`-th of the config's ple_layer_ids.
Value embed_ngrams(Network& net, int index);

// Gives the config each layer's hash constants, as ple_multipliers, ple_offsets and ple_sizes.
void complete_ngrams(const Config& given, Json& config);
void ngrams_from_safetensors(Tensors& tensors, const Config& config);
void read_ngrams(GgufConfigReader& file);
void write_ngrams(GgufKeyWriter& file);

}  // namespace lanner::models
