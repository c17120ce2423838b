#pragma once

#include "program/program.h"

namespace lanner {

// The patterns that a backend takes. The unfused program is always legal too.
struct Fusions {
  bool parts = false;               // Linears of one input (Q, K and V) become one
  bool activation = false;          // gate, up and activation; or one Linear and its activation
  bool residual = false;            // the addition after a Linear or Experts
  bool norm = false;                // an RMS norm goes into the Linears and Experts that read it
  bool prepare_attention = false;   // see PrepareAttention
  bool norm_residual = false;       // see NormResidual
  bool adapted_activation = false;  // `activation`, also for a Linear that has adapters
  bool gated_norm = false;          // see GatedNorm
  bool shared_expert = false;       // see SharedExpert

  // Those that save passes over memory, which is a gain on every device.
  static constexpr Fusions common() { return {true, true, true, true, true, true, true}; }
  // Also those that only save launches.
  static constexpr Fusions all() { return {true, true, true, true, true, true, true, true, true}; }
};

// Also drops the ops, buffers and weights that no output or cache needs, and renumbers the rest.
Program fuse(Program program, const Fusions& fusions);

}  // namespace lanner
