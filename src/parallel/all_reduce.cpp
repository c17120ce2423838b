#include "parallel/all_reduce.h"

#ifdef LANNER_HAS_CUDA_HEADER
#include <cuda.h>
#endif
#ifdef LANNER_NCCL_HEADER
#include LANNER_NCCL_HEADER
#endif

#include <cstdio>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/os/process.h"
#include "base/os/shared_library.h"

namespace lanner {
namespace {

constexpr const char* kName = "AllReduce";

class HostSum final : public Partner {
 public:
  explicit HostSum(std::shared_ptr<Ranks> ranks) : ranks_(std::move(ranks)) {}

  std::string name() const override { return kName; }
  void run(const Step&, int, std::span<const float> in, std::span<float> out) override {
    ranks_->sum(in, out);
  }

 private:
  std::shared_ptr<Ranks> ranks_;
};

#ifdef LANNER_NCCL_HEADER

std::optional<SharedLibrary> nccl;

// NCCL logs to whatever `stdout` was when it loaded or started, where it would mix with the answer.
// NCCL_DEBUG_FILE is no cure: the version line ignores it, and it empties the file that it names.
class KeepOffStdout {
 public:
  KeepOffStdout() = default;
  KeepOffStdout(const KeepOffStdout&) = delete;
  KeepOffStdout& operator=(const KeepOffStdout&) = delete;
  ~KeepOffStdout() { stdout = real_; }

 private:
  std::FILE* real_ = std::exchange(stdout, stderr);
};

void check_nccl(ncclResult_t code) {
  if (code == ncclSuccess) return;
  fail("NCCL has failed: {}", LANNER_FUNCTION_IN(*nccl, ncclGetErrorString)(code));
}

// The communicator lasts as long as the process. Destroying one waits for the other ranks, and for
// every CUDA graph that has used it.
class NcclSum final : public Partner {
 public:
  explicit NcclSum(std::shared_ptr<Ranks> ranks) : ranks_(std::move(ranks)) {
    const KeepOffStdout quiet;
    const RankPlace& place = ranks_->place();
    // NCCL's ranks find each other through sockets, by default on an outward interface.
    if (place.local_ranks == place.ranks) set_environment_default("NCCL_SOCKET_IFNAME", "lo");
    ncclUniqueId id{};
    if (place.rank == 0) check_nccl(LANNER_FUNCTION_IN(*nccl, ncclGetUniqueId)(&id));
    id = ranks_->gather(id)[0];
    check_nccl(
        LANNER_FUNCTION_IN(*nccl, ncclCommInitRank)(&communicator_, place.ranks, id, place.rank));
    // Unless the communicator is aborted, NCCL's kernels wait for a dead rank for ever.
    ranks_->on_failure([abort = LANNER_FUNCTION_IN(*nccl, ncclCommAbort),
                        communicator = communicator_] { abort(communicator); });
  }

  std::string name() const override { return kName; }
  bool on_device() const override { return true; }
  void run(const Step&, int, std::span<const float>, std::span<float>) override {
    fail("NCCL works only in a CUDA device's memory");
  }
  void enqueue(const float* in, float* out, int64_t count, void* stream) override {
    ranks_->check();
    check_nccl(all_reduce_(in, out, count, ncclFloat32, ncclSum, communicator_,
                           static_cast<cudaStream_t>(stream)));
  }

 private:
  std::shared_ptr<Ranks> ranks_;
  ncclComm_t communicator_ = nullptr;
  decltype(&ncclAllReduce) all_reduce_ = LANNER_FUNCTION_IN(*nccl, ncclAllReduce);
};

#endif

}  // namespace

std::shared_ptr<Partner> make_host_sum(std::shared_ptr<Ranks> ranks) {
  return std::make_shared<HostSum>(std::move(ranks));
}

#ifdef LANNER_NCCL_HEADER

std::string load_nccl() {
  const KeepOffStdout quiet;
  const std::string toolkit = environment_variable("CUDA_HOME");
  std::string problem;
  for (const std::string& folder :
       {std::string(), (toolkit.empty() ? "/usr/local/cuda" : toolkit) + "/lib64/"}) {
    try {
      nccl.emplace(folder + "libnccl.so.2");
      return "";
    } catch (const Error& error) {
      if (problem.empty()) problem = error.what();
    }
  }
  return problem;
}

std::shared_ptr<Partner> make_nccl_sum(std::shared_ptr<Ranks> ranks) {
  return std::make_shared<NcclSum>(std::move(ranks));
}

#else

std::string load_nccl() { return "lanner was built without nccl.h"; }
std::shared_ptr<Partner> make_nccl_sum(std::shared_ptr<Ranks>) { fail("{}", load_nccl()); }

#endif

std::string cuda_card_identity(int device_index) {
#ifdef LANNER_HAS_CUDA_HEADER
  const SharedLibrary driver(nvidia_driver_library_name());
  CUdevice device = 0;
  CUuuid uuid{};
  if (LANNER_FUNCTION_IN(driver, cuDeviceGet)(&device, device_index) == CUDA_SUCCESS &&
      LANNER_FUNCTION_IN(driver, cuDeviceGetUuid_v2)(&uuid, device) == CUDA_SUCCESS) {
    return {uuid.bytes, sizeof uuid.bytes};
  }
#endif
  fail("the NVIDIA driver does not say which card cuda:{} is", device_index);
}

}  // namespace lanner
