#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

namespace lanner {

using Digest = std::array<uint8_t, 32>;

// The SHA-256 of these bytes, one after another.
Digest digest_of(std::initializer_list<std::span<const std::byte>> parts);

}  // namespace lanner
