#pragma once

#include <memory>

#include "backends/common/host_moves.h"
#include "backends/cpu/cache/kv_cache.h"
#include "backends/cpu/cache/state_slots.h"
#include "backends/cpu/instruction_set.h"
#include "backends/cpu/weights.h"
#include "program/page_copier.h"

namespace lanner::cpu {

// It has no memory until its members allocate theirs.
struct CpuKvStore final : KvStore, PageCopier {
  CpuKvStore(const Program& program, const Limits& limits, const InstructionSet& set)
      : cache(program, set.kv_form(limits.kv_type)),
        states(program, set.kernels),
        kept({program, limits, kPageTokens}) {}

  void copy_pages(CopyTo to, std::span<const PageCopy> copies) override;

  KvCache cache;
  StateSlots states;
  HostKeptRows kept;
};

Footprint footprint_of(const Program& program, const Limits& limits, const InstructionSet& set,
                       int threads);

std::unique_ptr<Executor> make_executor(const SizedProgram& sized, const Weights& weights,
                                        CpuKvStore& kv, std::byte* scratch,
                                        const InstructionSet& set, ThreadPool& pool);

}  // namespace lanner::cpu
