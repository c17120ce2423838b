#pragma once

#include <string_view>

#include "backends/cpu/kernels.h"

namespace lanner::cpu {

struct InstructionSet {
  std::string_view name;  // as LANNER_CPU takes it
  std::string_view description;
  const Kernels& kernels;
  bool has_bf16 = false;

  InputType input_type(Format weights) const {
    if (is_quantized(weights)) return InputType::Int8;
    return weights == Format::BF16 && has_bf16 ? InputType::BF16 : InputType::F32;
  }
};

// The widest that the processor has and LANNER_CPU allows.
InstructionSet choose_instruction_set();

}  // namespace lanner::cpu
