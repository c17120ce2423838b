#pragma once

#include <type_traits>

#include "backends/cpu/kernels.h"

// One instruction set's functions; `Kernels` says what each does.

namespace lanner::cpu::LANNER_ISA {

template <auto Member>
using Entry = std::remove_pointer_t<std::remove_cvref_t<decltype(Kernels{}.*Member)>>;

Entry<&Kernels::pointwise> pointwise;
Entry<&Kernels::normalize> normalize;
Entry<&Kernels::rotate> rotate;
Entry<&Kernels::blend> blend;
Entry<&Kernels::dot_rows> dot_rows;
Entry<&Kernels::add_rows> add_rows;
Entry<&Kernels::prepare_input> prepare_input;
Entry<&Kernels::multiply_floats> multiply_floats;
Entry<&Kernels::multiply_quantized> multiply_quantized;
Entry<&Kernels::store_key> store_key;
Entry<&Kernels::store_value> store_value;
Entry<&Kernels::attend_span> attend_span;
Entry<&Kernels::score_blocks> score_blocks;
Entry<&Kernels::convolve> convolve;
Entry<&Kernels::delta_rule> delta_rule;
Entry<&Kernels::selective_scan> selective_scan;

}  // namespace lanner::cpu::LANNER_ISA
