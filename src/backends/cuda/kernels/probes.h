#pragma once

#include <cstddef>

#include "backends/cuda/kernels/queue.h"

// Kernels that measure.

namespace lanner::cuda {

// Whether the code that the driver chose for the current card has Hopper's instructions.
bool runs_hopper_code();

// Does nothing but end the profile of the kernel before it.
inline constexpr const char* kMarker = "marker";
void launch_marker(Queue& queue);

// Reads the memory once.
void launch_read_probe(Queue& queue, void* memory, size_t bytes);
// Keeps the tensor cores busy as the card's fastest product would, for some rounds of about a
// microsecond. Writes a word to `memory`, and returns the operations done.
double launch_product_probe(Queue& queue, void* memory, int rounds);

}  // namespace lanner::cuda
