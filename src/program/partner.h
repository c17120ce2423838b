#pragma once

#include <span>
#include <string>

#include "program/step.h"
#include "quant/strips.h"

namespace lanner {

// The other end of a Handoff. The executor calls it from the thread that drives the executor, once
// for each such op in each step where the op has rows, and in the program's order.
class Partner {
 public:
  virtual ~Partner() = default;

  virtual std::string name() const = 0;  // for the printed program

  // `in` is [rows, the op's inputs side by side] and `out` is [rows, its width], both in host
  // memory. The step's tokens may be kLastSampled. What it throws fails the device.
  virtual void run(const Step& step, int rows, std::span<const float> in, std::span<float> out) = 0;

  // A partner that works in a CUDA device's memory is called through `enqueue` instead, which only
  // queues the work on a cudaStream_t. `count` may then be rounded up, alike on every rank.
  virtual bool on_device() const { return false; }
  virtual void enqueue(const float* /*in*/, float* /*out*/, int64_t /*count*/, void* /*stream*/) {}
};

// A partner that runs a layer's experts, and lets a GPU read its copy of their weights.
class ExpertHost : public Partner {
 public:
  enum Part : uint8_t { kGate, kUp, kDown };

  // Valid from before the GPU's executor is made until after it is destroyed.
  virtual HostMatrix matrix(int part) const = 0;
  // If not, every step streams them.
  virtual bool runs_experts() const { return true; }
};

}  // namespace lanner
