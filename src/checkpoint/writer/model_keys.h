#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/writer/metadata_writer.h"

namespace lanner {

// Writes a config as GGUF's keys, and adds to `tensors`, which have GGUF's names, the rope divisors
// that stand in for some of them. What GGUF cannot say goes into a key of lanner's own, with a
// warning, since other programs will ignore it.
void write_model_keys(const Config& config, Tensors& tensors, MetadataWriter& metadata);

}  // namespace lanner
