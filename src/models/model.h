#pragma once

#include <string>

#include "base/json_fwd.h"
#include "program/program.h"

namespace lanner {

class Checkpoint;

struct Model {
  Program program;     // not yet fused; its weights keep the checkpoint's files open
  std::string family;  // as a config's model_type spells it
  int context_length;  // the positions that it was made for
  int vocabulary_size;
};

// Checks the config and the shape of every weight, and warns of tensors that it leaves unused.
// Reads no matrix.
Model build_model(const Checkpoint& checkpoint);

// Throws, naming the family, unless build_model knows it. Takes a config.json, so that a model can
// be refused before its weights download.
void require_supported_family(const Json& config);

}  // namespace lanner
