#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <string_view>
#include <type_traits>

#include "backends/cuda/kernels/values.h"

// Owners of the CUDA runtime's resources, and its errors as ours.

namespace lanner::cuda {

// `doing` completes "while ...", or names a kernel.
void check(cudaError_t status, std::string_view doing);

template <auto Destroy>
struct Deleter {
  template <class T>
  void operator()(T* handle) const {
    Destroy(handle);
  }
};
template <class Handle, auto Destroy>
using Owner = std::unique_ptr<std::remove_pointer_t<Handle>, Deleter<Destroy>>;

using DeviceMemory = Owner<uint8_t*, cudaFree>;
using PinnedMemory = Owner<uint8_t*, cudaFreeHost>;  // kernels can read and write it too
using Stream = Owner<cudaStream_t, cudaStreamDestroy>;
using Event = Owner<cudaEvent_t, cudaEventDestroy>;
using Graph = Owner<cudaGraphExec_t, cudaGraphExecDestroy>;

// Filled with zeros.
DeviceMemory allocate_device(int64_t bytes, std::string_view purpose);
PinnedMemory allocate_pinned(int64_t bytes);
// An urgent stream's blocks take the room that appears before those of others do.
Stream make_stream(bool is_urgent = false);
Event make_event(unsigned flags = cudaEventDisableTiming);

// Starts a copy between host and device, in either direction.
void copy_rows(Floats to, Floats from, int width, int rows, cudaStream_t stream);

// Records what is launched on a stream, in place of running it.
class Capture {
 public:
  explicit Capture(cudaStream_t stream);
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture();
  Graph finish();

 private:
  cudaStream_t stream_;
};

}  // namespace lanner::cuda
