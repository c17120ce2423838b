#include "engine/devices.h"

#include <charconv>
#include <filesystem>
#include <optional>

#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/reference/reference_backend.h"
#include "base/error.h"
#include "base/log.h"

namespace lanner {

#ifndef LANNER_WITH_CUDA
int count_cuda_devices() { return 0; }

std::unique_ptr<Backend> make_cuda_backend(const BackendOptions&) {
  fail("this lanner was built without CUDA; install nvcc and build it again");
}
#endif

namespace {

bool has_nvidia_driver() {
  std::error_code ignored;
  return std::filesystem::exists("/dev/nvidiactl", ignored) ||
         std::filesystem::exists("/proc/driver/nvidia", ignored);
}

std::optional<int> cuda_index(std::string_view device) {
  if (device == "cuda") return 0;
  constexpr std::string_view kPrefix = "cuda:";
  if (!device.starts_with(kPrefix)) return std::nullopt;
  const char* last = device.data() + device.size();
  int index = 0;
  const auto [end, error] = std::from_chars(device.data() + kPrefix.size(), last, index);
  if (error != std::errc() || end != last || index < 0) return std::nullopt;
  return index;
}

std::unique_ptr<Backend> open_best(const BackendOptions& options) {
  if (count_cuda_devices() > 0 || has_nvidia_driver()) {
    try {
      return make_cuda_backend(options);
    } catch (const Error& error) {
      log_warning(str("using the CPU, since the GPU cannot be used: {}", error.what()));
    }
  }
  return make_cpu_backend(options);
}

}  // namespace

std::unique_ptr<Backend> open_device(std::string_view device, BackendOptions options) {
  if (device == "auto") return open_best(options);
  if (device == "cpu") return make_cpu_backend(options);
  if (device == "reference") return make_reference_backend(options);
  const std::optional<int> index = cuda_index(device);
  if (!index) fail("there is no device \"{}\": use auto, cpu, cuda, cuda:N or reference", device);
  options.device_index = *index;
  try {
    return make_cuda_backend(options);
  } catch (const Error& error) {
    fail("cannot use the device {}: {}", device, error.what());
  }
}

std::vector<std::string> list_devices() {
  std::vector<std::string> names;
  for (int i = 0, count = count_cuda_devices(); i < count; ++i) names.push_back(str("cuda:{}", i));
  names.emplace_back("cpu");
  return names;
}

}  // namespace lanner
