#include "base/error.h"

#include <fmt/format.h>

namespace lanner {

std::string format_message(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

}  // namespace lanner
