#pragma once

#include <memory>
#include <vector>

#include "program/backend.h"

namespace lanner {

// Holds the weights, caches and scratch of some programs, on any devices. It outlives the
// executors that it loads.
class ModelMemory {
 public:
  ScratchSpace& add_scratch(Device& device, const ScratchSize& size) {
    return keep(device.make_scratch(size));
  }

  // The cache comes first, so that a lack of memory shows before any weight is read.
  std::unique_ptr<Executor> load(Device& device, const SizedProgram& sized,
                                 std::span<const int> pages, ScratchSpace& scratch) {
    KvStore& kv = keep(device.make_kv_store(sized, pages));
    if (used_weights_ == 0) first_kv_ = &kv;
    if (used_weights_ == weights_.size()) weights_.push_back(device.load_weights(sized));
    return device.compile(sized, *weights_[used_weights_++], kv, scratch);
  }

  // For a program that shares nothing.
  std::unique_ptr<Executor> load(Device& device, const SizedProgram& sized,
                                 std::span<const int> pages) {
    return load(device, sized, pages, add_scratch(device, sized.footprint.scratch));
  }

  // Of the program that was loaded first.
  KvStore& first_kv() const { return *first_kv_; }

  const WeightSet& last_weights() const { return *weights_[used_weights_ - 1]; }

  // Frees all but the weights, once the executors are gone. The same programs must then be loaded
  // in the same order, and each gets its weights back unread.
  void keep_only_weights() {
    owners_.clear();
    used_weights_ = 0;
  }

 private:
  template <class Owner>
  Owner& keep(std::unique_ptr<Owner> owner) {
    Owner& kept = *owner;
    owners_.push_back(std::move(owner));
    return kept;
  }

  std::vector<std::unique_ptr<MemoryOwner>> owners_;
  std::vector<std::unique_ptr<WeightSet>> weights_;
  size_t used_weights_ = 0;
  KvStore* first_kv_ = nullptr;
};

}  // namespace lanner
