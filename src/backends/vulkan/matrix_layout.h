#pragma once

#include <optional>
#include <span>

#include "backends/vulkan/runtime/commands.h"
#include "backends/vulkan/shaders/product_interface.h"

// Finds out how a device's cooperative matrices lie in registers, for multiply_direct.

namespace lanner::vulkan {

// `held` has each thread's weights and then its inputs. There is no result unless the layout is of
// the kind that multiply_direct needs.
std::optional<MatrixLayout> layout_from(std::span<const HeldElements> held);

std::optional<MatrixLayout> probe_matrix_layout(Context& context);

}  // namespace lanner::vulkan
