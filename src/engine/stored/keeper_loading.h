#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "engine/load/model_plan.h"
#include "engine/stored/prefix_keeper.h"

namespace lanner {

// What the model's files are now. Take it before any of them is read.
std::string stamp_of_files(const std::filesystem::path& model, const EngineOptions& options);

// `kv` is the model's. Null if `store` is, or if the model reuses no prefixes. Its pages are found
// only by an engine with the same files, program, cache type, device and build of lanner.
std::unique_ptr<PrefixKeeper> make_prefix_keeper(std::shared_ptr<PageStore> store,
                                                 const std::string& files_stamp,
                                                 const ModelPlan& plan,
                                                 const EngineOptions& options,
                                                 const CacheShape& shape, KvStore& kv);

}  // namespace lanner
