#pragma once

#include <memory>

#include "program/program.h"

namespace lanner {

// One rank's part of an unfused program. It has a portion of each Cut, and hands its partial
// results to `all_reduce`, in the same order as every other rank. Its weights are lazy slices.
//
// Rank 0 alone has the token embeddings, the logits and the outputs. So the others sample nothing,
// and are run on steps whose tokens are all 0.
Program shard(const Program& program, int rank, int ranks,
              const std::shared_ptr<Partner>& all_reduce);

}  // namespace lanner
