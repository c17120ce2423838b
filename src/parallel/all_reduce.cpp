#include "parallel/all_reduce.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "base/error.h"

namespace lanner {
namespace {

constexpr const char* kName = "AllReduce";

class MpiSum final : public Partner {
 public:
  explicit MpiSum(std::shared_ptr<Ranks> ranks) : ranks_(std::move(ranks)) {}

  std::string name() const override { return kName; }
  void run(const Step&, int, std::span<const float> in, std::span<float> out) override {
    ranks_->sum(in, out);
  }

 private:
  std::shared_ptr<Ranks> ranks_;
};

// The little of nccl.h that is needed, which has not changed within NCCL 2.
struct NcclId {
  char bytes[128];
};
constexpr int kNcclFloat32 = 7, kNcclSum = 0;

void* nccl_library = nullptr;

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

template <class... Arguments>
auto nccl_function(const char* name) {
  void* address = dlsym(nccl_library, name);
  if (!address) fail("the NCCL library lacks {}", name);
  return reinterpret_cast<int (*)(Arguments...)>(address);
}

void check_nccl(int code) {
  if (code == 0) return;
  const auto describe =
      reinterpret_cast<const char* (*)(int)>(dlsym(nccl_library, "ncclGetErrorString"));
  fail("NCCL has failed: {}", describe(code));
}

// The communicator lasts as long as the process. Destroying one waits for the other ranks, and for
// every CUDA graph that has used it.
class NcclSum final : public Partner {
 public:
  explicit NcclSum(std::shared_ptr<Ranks> ranks) : ranks_(std::move(ranks)) {
    const KeepOffStdout quiet;
    const MpiPlace& place = ranks_->place();
    NcclId id{};
    if (place.rank == 0) check_nccl(nccl_function<NcclId*>("ncclGetUniqueId")(&id));
    id = ranks_->gather(id)[0];
    check_nccl(nccl_function<void**, int, NcclId, int>("ncclCommInitRank")(
        &communicator_, place.ranks, id, place.rank));
    // Its kernels would wait for a dead rank for ever.
    ranks_->on_failure([abort = nccl_function<void*>("ncclCommAbort"),
                        communicator = communicator_] { abort(communicator); });
  }

  std::string name() const override { return kName; }
  bool on_device() const override { return true; }
  void run(const Step&, int, std::span<const float>, std::span<float>) override {
    fail("NCCL works only in a CUDA device's memory");
  }
  void enqueue(const float* in, float* out, int64_t count, void* stream) override {
    ranks_->check();
    check_nccl(all_reduce_(in, out, count, kNcclFloat32, kNcclSum, communicator_, stream));
  }

 private:
  std::shared_ptr<Ranks> ranks_;
  void* communicator_ = nullptr;
  int (*all_reduce_)(const float*, float*, size_t, int, int, void*, void*) =
      nccl_function<const float*, float*, size_t, int, int, void*, void*>("ncclAllReduce");
};

}  // namespace

std::shared_ptr<Partner> make_mpi_sum(std::shared_ptr<Ranks> ranks) {
  return std::make_shared<MpiSum>(std::move(ranks));
}

std::string load_nccl() {
  const KeepOffStdout quiet;
  const char* toolkit = std::getenv("CUDA_HOME");
  std::string problem;
  for (const std::string& folder :
       {std::string(), str("{}/lib64/", toolkit ? toolkit : "/usr/local/cuda")}) {
    nccl_library = dlopen((folder + "libnccl.so.2").c_str(), RTLD_NOW);
    if (nccl_library) return "";
    if (problem.empty()) problem = dlerror();
  }
  return problem;
}

std::shared_ptr<Partner> make_nccl_sum(std::shared_ptr<Ranks> ranks) {
  return std::make_shared<NcclSum>(std::move(ranks));
}

std::string cuda_card_identity(int device_index) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto get = reinterpret_cast<int (*)(int*, int)>(dlsym(driver, "cuDeviceGet"));
  const auto get_uuid = reinterpret_cast<int (*)(char*, int)>(dlsym(driver, "cuDeviceGetUuid_v2"));
  int device = 0;
  std::string uuid(16, '\0');
  if (!get || !get_uuid || get(&device, device_index) != 0 || get_uuid(uuid.data(), device) != 0) {
    fail("the NVIDIA driver does not say which card cuda:{} is", device_index);
  }
  return uuid;
}

}  // namespace lanner
