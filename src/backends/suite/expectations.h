#pragma once

#include "backends/suite/scenario.h"

// What a backend is held to.

namespace lanner::suite {

// The relative error allowed in a row, by Arithmetic: up to twice what the stated rounding makes in
// the worst of a few hundred rows. Rounding one operand to bf16 makes an error of 0.0017, and to
// int8 in blocks 0.005 to 0.008. Attention's scores multiply those of queries and keys.
struct Tolerances {
  double float32, lookup, float_product, quantized_product, attention, attention_q8, recurrence;
  double fp8_product = quantized_product;

  double of(Arithmetic arithmetic, KvType kv_type) const {
    switch (arithmetic) {
      case Arithmetic::Float32: return float32;
      case Arithmetic::Lookup: return lookup;
      case Arithmetic::FloatProduct: return float_product;
      case Arithmetic::QuantizedProduct: return quantized_product;
      case Arithmetic::Fp8Product: return fp8_product;
      case Arithmetic::Attention: return kv_type == KvType::Q8 ? attention_q8 : attention;
      case Arithmetic::Recurrence: return recurrence;
    }
    __builtin_unreachable();
  }
};

// Products in bf16 or f32; int8 activations for quantized weights.
inline constexpr Tolerances kCpu{2e-5, 2e-5, 7e-3, 1.8e-2, 1.5e-2, 4e-2, 2e-5};
// Weights, activations, Q, K, V and probabilities in bf16; sums in f32. Rounding to FP8 makes
// an error of 0.027.
inline constexpr Tolerances kCuda{2e-5, 5e-3, 7e-3, 8e-3, 1.5e-2, 4e-2, 7e-3, 5e-2};
// The same, but with int8 activations for quantized weights, as on the CPU.
inline constexpr Tolerances kCudaInt8 = [] {
  Tolerances tolerances = kCuda;
  tolerances.quantized_product = kCpu.quantized_product;
  return tolerances;
}();
// Products in f16 or f32; for a few rows, int8 activations for quantized weights.
inline constexpr Tolerances kVulkan{2e-5, 2e-5, 2e-3, 1.8e-2, 1.5e-2, 4e-2, 2e-5};

// Those above, by the device's name and description.
Tolerances tolerances_of(const DeviceInfo& device);

// Whether the backend has all the ops and formats of the program.
bool can_run(const DeviceInfo& device, const Program& program);

// The reference's answer, for a run with that type of cache. It rounds its own only to FP8, which
// is too coarse to compare with exact keys and values.
Trace expected_of(Device& reference, const Scenario& scenario, KvType kv_type);

}  // namespace lanner::suite
