#pragma once

#include <string_view>

#include "backends/cpu/kernels.h"
#include "program/limits.h"

namespace lanner::cpu {

struct InstructionSet {
  std::string_view name;  // as LANNER_CPU takes it
  std::string_view description;
  const Kernels& kernels;
  bool has_fast_bf16 = false;

  InputType input_type(Format weights) const {
    if (has_integer_codes(weights)) return InputType::Int8;
    return weights == Format::BF16 && has_fast_bf16 ? InputType::BF16 : InputType::F32;
  }
  KvForm kv_form(KvType type) const {
    switch (type) {
      case KvType::F32: return KvForm::F32;
      case KvType::F16: return KvForm::F16;
      case KvType::BF16: return has_fast_bf16 ? KvForm::Pairs : KvForm::BF16;
      case KvType::Q8: return KvForm::Q8;
      case KvType::FP8: return KvForm::FP8;
    }
    __builtin_unreachable();
  }
};

// The widest that the processor has and LANNER_CPU allows.
InstructionSet choose_instruction_set();

}  // namespace lanner::cpu
