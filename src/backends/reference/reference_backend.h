#pragma once

#include <memory>

#include "program/backend.h"

namespace lanner {

// Each op in plain float32 loops: the definition that the other backends are tested against. It
// takes no fusions, and keeps keys and values in float32. With KvType::FP8, which only tests give
// it, it first rounds them as such a cache does.
std::unique_ptr<Device> make_reference_device(const DeviceOptions& options);

}  // namespace lanner
