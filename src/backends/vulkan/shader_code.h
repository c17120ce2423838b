#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace lanner::vulkan {

// The SPIR-V of shaders/NAME.comp, or as "NAME.MACRO", of its fast path. The build embeds them.
std::span<const uint32_t> shader_code(std::string_view name);

}  // namespace lanner::vulkan
