#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "models/files/adapter_file.h"
#include "program/program.h"

namespace lanner {

// Brings adapters to a model as it is built. No family knows of them: their changes ride on the
// checkpoint's matrices, through any views that the family takes, and so reach its Linear ops.
class AdapterFitter {
 public:
  explicit AdapterFitter(std::span<const std::filesystem::path> paths);

  // Before the model is built. `tensors` have the layout of open_checkpoint.h, but for experts.
  // Throws if an adapter was made for another model.
  void attach(Tensors& tensors, const Config& config);
  // Afterwards, it makes each change a LowRank. Throws if one has reached no Linear.
  void take_up(Program& program, bool has_tower) const;

 private:
  std::vector<AdapterFile> files_;
};

// The model as a request with no adapter sees it.
Program without_adapters(Program program);

}  // namespace lanner
