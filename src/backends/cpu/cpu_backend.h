#pragma once

#include <memory>

#include "program/backend.h"

namespace lanner {

// Uses the widest instructions that the processor has. The environment variable LANNER_CPU, read
// here, caps them: avx512, avxvnni, avx2, neon or portable. Any other value throws an Error.
std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options);

// The same, for the many parts of one model. Its executors share their working memory, so they must
// run one at a time, and never from one another's Handoff.
std::unique_ptr<Backend> make_cpu_backend_for_parts(const BackendOptions& options);

}  // namespace lanner
