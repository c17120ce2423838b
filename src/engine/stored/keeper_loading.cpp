#include "engine/stored/keeper_loading.h"

#include <set>

#include "base/ascii.h"
#include "base/log.h"
#include "base/option_name.h"
#include "base/os/file_stamp.h"
#include "checkpoint/gguf_file.h"
#include "models/adapters.h"
#include "program/printer.h"

namespace lanner {
namespace {

namespace fs = std::filesystem;

Digest fingerprint_of(const std::string& files_stamp, const ModelPlan& plan,
                      const EngineOptions& options) {
  const DeviceInfo device = plan.placement.info();
  const Limits& limits = plan.memory.limits;
  const Program program = without_adapters(plan.model.program);  // a page's scope covers its own
  // A CPU's description ends with its threads, on which no bit depends.
  const std::string processor = device.description.substr(
      0, device.name == "cpu" ? device.description.rfind(',') : std::string::npos);
  std::string text = str("{}\n{}\n{}\n{} {} {} {} {}\n{}", build_stamp(), files_stamp, processor,
                         device.page_tokens, kv_type_name(limits.kv_type), limits.compact_weights,
                         options.deterministic, options.quantize, print_program(program));
  // Some vectors, such as rope's frequencies, are worked out from the options.
  for (const Weight& weight : program.weights) {
    if (weight.rows != 1) continue;
    const std::vector<float> values = weight.floats();
    text.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
  }
  return digest_of({std::as_bytes(std::span(text))});
}

}  // namespace

std::string stamp_of_files(const fs::path& model, const EngineOptions& options) {
  std::error_code ignored;
  const bool is_folder = fs::is_directory(model, ignored);
  const fs::path folder = is_folder ? model : fs::absolute(model).parent_path();
  std::set<fs::path> files;
  if (!is_folder) {
    for (const std::string& part : gguf_parts(model.filename().string()))
      files.insert(folder / part);
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const bool is_tower =
        lower_case(entry.path().filename().string()).find("mmproj") != std::string::npos;
    if ((is_folder || is_tower) && entry.is_regular_file(ignored)) files.insert(entry.path());
  }
  std::string stamp = file_stamp(options.mmproj);
  for (const fs::path& file : files)
    stamp += str("\n{} {}", fs::weakly_canonical(file, ignored).string(), file_stamp(file));
  return stamp;
}

std::unique_ptr<PrefixKeeper> make_prefix_keeper(std::shared_ptr<PageStore> store,
                                                 const std::string& files_stamp,
                                                 const ModelPlan& plan,
                                                 const EngineOptions& options,
                                                 const CacheShape& shape, KvStore& kv) {
  if (!store || !options.prefix_cache || plan.model.task != Task::Generate) return nullptr;
  auto* const copier = dynamic_cast<PageCopier*>(&kv);
  if (!copier || plan.placement.offloaded) {
    log_warning(str("{} and {} have no effect on this model, since {}",
                    option_name("kv_host_memory"), option_name("kv_disk"),
                    copier ? "it is split with the CPU" : "its device cannot copy pages"));
    return nullptr;
  }
  const Footprint footprint = plan.placement.footprint(plan.model.program, plan.memory.limits);
  std::vector<int64_t> page_bytes = footprint.page_bytes;
  page_bytes.push_back(footprint.state_bytes);
  return std::make_unique<PrefixKeeper>(std::move(store),
                                        fingerprint_of(files_stamp, plan, options), *copier, shape,
                                        std::move(page_bytes));
}

}  // namespace lanner
