#pragma once

#include "backends/cpu/kernels/simd.h"

// What storing keys and values shares with attending to them.

namespace lanner::cpu::LANNER_ISA {

// The terms of a sum that a lane holds, and their size.
template <KvForm T>
inline constexpr int kLaneTerms = T == KvForm::Pairs ? 2 : 1;
template <KvForm T>
inline constexpr int kLaneBytes = kLaneTerms<T> * element_bytes(T);

template <class Visit>
LANNER_INLINE void with_form(KvForm form, Visit visit) {
  switch (form) {
    case KvForm::F32: return visit.template operator()<KvForm::F32>();
    case KvForm::F16: return visit.template operator()<KvForm::F16>();
    case KvForm::BF16: return visit.template operator()<KvForm::BF16>();
    case KvForm::Q8: return visit.template operator()<KvForm::Q8>();
    case KvForm::FP8: return visit.template operator()<KvForm::FP8>();
    case KvForm::Pairs:
#ifdef LANNER_ISA_AVX512
      return visit.template operator()<KvForm::Pairs>();
#else
      __builtin_unreachable();
#endif
  }
}

}  // namespace lanner::cpu::LANNER_ISA
