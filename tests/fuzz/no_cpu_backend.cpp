#include "backends/cpu/cpu_backend.h"
#include "base/error.h"

std::unique_ptr<lanner::Backend> lanner::make_cpu_backend(const BackendOptions&) {
  fail("the fuzzers' build has no CPU backend");
}

std::unique_ptr<lanner::Backend> lanner::make_cpu_backend_for_parts(const BackendOptions& options) {
  return make_cpu_backend(options);
}
