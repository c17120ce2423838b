#pragma once

#include "program/program.h"

namespace lanner {

// Has every layer overwrite the first one's cache. That is enough for an unfused program whose
// sequences run whole in one step, if its caches are alike and each is read before the next is
// written.
inline void share_one_cache(Program& program) {
  for (Op& op : program.ops) {
    if (auto* write = std::get_if<KvWrite>(&op)) write->cache = 0;
    if (auto* attend = std::get_if<Attend>(&op)) attend->cache = 0;
  }
  program.caches.resize(1);
}

}  // namespace lanner
