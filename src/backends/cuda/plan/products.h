#pragma once

// What dense and expert products share.

#include <string>
#include <vector>

#include "backends/cuda/costs.h"
#include "backends/cuda/kernels/products/product.h"

namespace lanner::cuda {

bool is_skinny(const Queue& queue, int rows);

// Whether a wide product in bf16 or int8 can apply an ungated curve, and write the next operand.
bool wide_can_activate(const Curve& curve);

// `matrices` counts how many experts are read.
Work work_of(const Product& p, const std::string& name, double matrices = 1);

void launch_wide(Queue& queue, const Product& product, const Work& work);

enum class Inputs : uint8_t { Bf16, E4m3, Int8 };

// The shapes that the card's kernel has. Each one's `resident` counts the queue's multiprocessors.
std::vector<WideShape> wide_shapes(Queue& queue, Product p, Inputs inputs);

}  // namespace lanner::cuda
