#include "backends/cuda/cuda_backend.h"

#include <algorithm>
#include <cmath>

#include "backends/common/hosted_experts.h"
#include "backends/common/switches.h"
#include "backends/cuda/costs.h"
#include "backends/cuda/executor.h"
#include "backends/cuda/kernels/attention/attention.h"
#include "backends/cuda/kernels/probes.h"
#include "backends/cuda/runtime.h"
#include "base/error.h"

namespace lanner {
namespace cuda {
namespace {

void require_driver() {
  int version = 0;
  if (cudaDriverGetVersion(&version) != cudaSuccess || version == 0) {
    fail("no NVIDIA driver is installed (libcuda.so.1 was not found)");
  }
  constexpr int kMajor = CUDART_VERSION / 1000;
  if (version / 1000 < kMajor) {
    fail(
        "the NVIDIA driver supports CUDA {}.{}, and this lanner needs CUDA {}.0{}: update the "
        "driver",
        version / 1000, version % 1000 / 10, kMajor,
        kMajor == 13   ? " (driver 580 or later)"
        : kMajor == 12 ? " (driver 525 or later)"
                       : "");
  }
}

// The seconds of the fastest of a few runs.
template <class Launch>
double fastest(cudaStream_t stream, Launch launch) {
  const Event start = make_event(cudaEventDefault), end = make_event(cudaEventDefault);
  float least = INFINITY;
  for (int run = 0; run < 8; ++run) {
    check(cudaEventRecord(start.get(), stream), "timing");
    launch();
    check(cudaEventRecord(end.get(), stream), "timing");
    check(cudaEventSynchronize(end.get()), "timing");
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "timing");
    least = std::min(least, milliseconds);
  }
  return least / 1e3;
}

// Operations a second.
double product_rate(const Card& card, int rounds) {
  const DeviceMemory memory = allocate_device(256, "a test of the tensor cores");
  const Stream stream = make_stream();
  Queue queue(stream.get(), card, false);
  double operations = 0;
  const double seconds = fastest(
      stream.get(), [&] { operations = launch_product_probe(queue, memory.get(), rounds); });
  return operations / seconds;
}

// Takes a few milliseconds. The two take turns, since an idle card's clock is still rising.
bool gains_from_int8(Card card) {
  double best[2] = {};
  for (const bool int8 : {true, false, true, false}) {
    card.int8 = int8;
    best[int8] = std::max(best[int8], product_rate(card, 100));
  }
  return best[1] > kCosts.least_int8_gain * best[0];
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(const DeviceOptions& options) : deterministic_(options.deterministic) {
    require_driver();
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    if (status != cudaErrorNoDevice) check(status, "looking for GPUs");
    if (options.device_index >= count) {
      fail("the NVIDIA driver sees {} GPUs, so there is no cuda:{}", count, options.device_index);
    }
    check(cudaGetDeviceProperties(&properties_, options.device_index), "describing the GPU");
    if (properties_.major < 8) {
      fail("the {} has compute capability {}.{}, and lanner needs 8.0 or later", properties_.name,
           properties_.major, properties_.minor);
    }
    card_ = {.index = options.device_index,
             .multiprocessors = properties_.multiProcessorCount,
             .shared_bytes = static_cast<int>(properties_.sharedMemPerBlockOptin),
             .always_halves = is_switched_on("LANNER_CUDA_HALVES")};
    choose_device();
    choose_kernels();
  }

  DeviceInfo info() const override {
    const bool is_large = properties_.totalGlobalMem > kCosts.large_card_bytes;
    return {
        .name = str("cuda:{}", card_.index),
        .description =
            str("{}, compute capability {}.{}, {} kernels{}", properties_.name, properties_.major,
                properties_.minor, card_.hopper ? "Hopper" : "portable",
                card_.int8 ? " with int8 products" : ""),
        .host_memory = false,
        .page_tokens = kPageTokens,
        .step_rows = std::max(is_large ? kCosts.large_card_rows_each * card_.multiprocessors : 0,
                              kCosts.step_rows),
        .kv_type = KvType::BF16,
        .fusions = Fusions::all(),
        .speeds = kCosts.speeds};
  }

  int64_t system_free_bytes() const override {
    choose_device();
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for the free memory");
    return static_cast<int64_t>(free);
  }

  // The CPU and the card round differently, so with streaming a row's bits depend on its step.
  bool can_stream(const Encoding&) const override {
    return !deterministic_ && may_stream_experts();
  }

  Ceilings measure_ceilings() override {
    const int64_t bytes = std::min(free_bytes() / 2, int64_t{4} << 30);
    const DeviceMemory memory = allocate_device(bytes, "a bandwidth test");
    const Stream stream = make_stream();
    Queue queue(stream.get(), card_, false);
    const double reading =
        fastest(stream.get(), [&] { launch_read_probe(queue, memory.get(), bytes); });
    return {static_cast<double>(bytes) / reading, product_rate(card_, 20000)};
  }

 private:
  Footprint footprint(const Program& program, const Limits& limits) const override {
    return footprint_of(program, limits, card_);
  }

  std::unique_ptr<WeightSet> new_weights(const SizedProgram& sized) override {
    choose_device();
    return std::make_unique<CudaWeights>(sized, card_);
  }

  std::unique_ptr<KvStore> new_kv_store(const SizedProgram& sized,
                                        std::span<const int> pages) override {
    choose_device();
    return std::make_unique<CudaKvStore>(sized, pages, card_);
  }

  std::unique_ptr<ScratchSpace> new_scratch(const ScratchSize& size) override {
    choose_device();
    return std::make_unique<CudaScratch>(size);
  }

  std::unique_ptr<Executor> new_executor(const SizedProgram& sized, const WeightSet& weights,
                                         KvStore& kv, ScratchSpace& scratch) override {
    choose_device();
    return make_executor(sized, static_cast<const CudaWeights&>(weights),
                         static_cast<CudaKvStore&>(kv), static_cast<CudaScratch&>(scratch), card_,
                         deterministic_);
  }

  void choose_kernels() {
    const std::string setting = environment_variable("LANNER_CUDA_PORTABLE");
    const bool is_portable = is_switched_on("LANNER_CUDA_PORTABLE");
    if (is_portable && setting != "1" && setting != "bf16" && setting != "int8") {
      fail("LANNER_CUDA_PORTABLE is \"{}\", but must be 0, 1, bf16 or int8", setting);
    }
    card_.hopper = runs_hopper_code() && !is_portable;
    // So that any card can stand in for a GeForce.
    if (is_portable && setting != "1") card_.shared_bytes = kLeastSharedBytes;
    // A deterministic run must give a prompt the bits that single rows get, which are bf16's.
    if (card_.hopper || deterministic_ || setting == "bf16") return;
    card_.int8 = setting == "int8" || gains_from_int8(card_);
  }

  void choose_device() const { check(cudaSetDevice(card_.index), "choosing the GPU"); }

  bool deterministic_;
  cudaDeviceProp properties_{};
  Card card_{};
};

}  // namespace
}  // namespace cuda

int count_cuda_devices() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

std::unique_ptr<Device> make_cuda_device(const DeviceOptions& options) {
  return std::make_unique<cuda::CudaDevice>(options);
}

}  // namespace lanner
