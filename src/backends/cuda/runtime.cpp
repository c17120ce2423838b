#include "backends/cuda/runtime.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/option_name.h"
#include "base/progress.h"

namespace lanner::cuda {

void check(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail("CUDA failed ({}): {}. {} runs without the GPU", doing, cudaGetErrorString(status),
       option_setting("device", "cpu"));
}

DeviceMemory allocate_device(int64_t bytes, std::string_view purpose) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, std::max<int64_t>(bytes, 1));
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    fail("the GPU has no room for {} of {}; is another program using it? Lower {}, {} or {}",
         format_bytes(bytes), purpose, option_name("context"), option_name("kv_memory"),
         option_name("prefill_chunk"));
  }
  check(status, "allocating memory");
  DeviceMemory owner(static_cast<uint8_t*>(memory));
  check(cudaMemsetAsync(memory, 0, bytes, cudaStreamPerThread), "clearing memory");
  check(cudaStreamSynchronize(cudaStreamPerThread), "clearing memory");
  return owner;
}

PinnedMemory allocate_pinned(int64_t bytes) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, std::max<int64_t>(bytes, 1)), "allocating pinned host memory");
  return PinnedMemory(static_cast<uint8_t*>(memory));
}

Stream make_stream(bool is_urgent) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, is_urgent ? -1 : 0),
        "creating a stream");
  return Stream(stream);
}

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return Event(event);
}

void copy_rows(Floats to, Floats from, int width, int rows, cudaStream_t stream) {
  check(
      cudaMemcpy2DAsync(to.data, sizeof(float) * to.stride, from.data, sizeof(float) * from.stride,
                        sizeof(float) * width, rows, cudaMemcpyDefault, stream),
      "copying a step's values");
}

Capture::Capture(cudaStream_t stream) : stream_(stream) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "recording a graph");
}

Capture::~Capture() {
  cudaGraph_t graph = nullptr;
  if (stream_ && cudaStreamEndCapture(stream_, &graph) == cudaSuccess) cudaGraphDestroy(graph);
}

Graph Capture::finish() {
  cudaGraph_t graph = nullptr;
  check(cudaStreamEndCapture(std::exchange(stream_, nullptr), &graph), "recording a graph");
  const Owner<cudaGraph_t, cudaGraphDestroy> owner(graph);
  cudaGraphExec_t ready = nullptr;
  check(cudaGraphInstantiate(&ready, graph), "building a graph");
  return Graph(ready);
}

}  // namespace lanner::cuda
