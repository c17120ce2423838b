#pragma once

#include <memory>

#include "offload/split.h"

namespace lanner {

// A GPU and the CPU as one device, which takes unfused programs. Its name, free memory and
// footprints are the GPU's.
class SplitBackend final : public Backend {
 public:
  Placement placement;

  SplitBackend(std::unique_ptr<Backend> device, std::unique_ptr<Backend> host)
      : device_(std::move(device)), host_(std::move(host)) {}

  Backend& device() const { return *device_; }
  Backend& host() const { return *host_; }

  DeviceInfo info() const override;
  int64_t free_bytes() const override { return device_->free_bytes(); }
  Ceilings measure_ceilings() override { return device_->measure_ceilings(); }
  Footprint footprint(const Program& program, const Limits& limits) const override;
  std::unique_ptr<Executor> compile(const Program& program, const Limits& limits,
                                    std::span<const int> pages) override;

  // Token tables are not counted, since they stay in their files.
  Footprint host_footprint(const Program& program, const Limits& limits) const;
  // Each part's fused program, under the name of its device.
  std::string print(const Program& program) const;

 private:
  int page_tokens() const;
  Split fused_split(const Program& program) const;
  Footprint part_footprint(const Program& whole, const Part& part, const Backend& backend,
                           const Limits& limits) const;

  std::unique_ptr<Backend> device_, host_;
};

// `backend` itself, or the GPU of a split one: for another model, which is to run there whole.
const Backend& bare_device(const Backend& backend);
Backend& bare_device(Backend& backend);

}  // namespace lanner
