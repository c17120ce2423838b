#pragma once

#include <map>
#include <string>

#include "program/backend.h"

namespace lanner {

struct FormatTotals {
  int64_t parameters = 0;
  int64_t bytes = 0;         // as the checkpoint's rows
  int64_t device_bytes = 0;  // in the device's layout, were all of them on it
};

// A program's weights, by the names of their encodings.
std::map<std::string, FormatTotals> total_by_format(const Program& program, const Device& device,
                                                    bool compact_weights);

}  // namespace lanner
