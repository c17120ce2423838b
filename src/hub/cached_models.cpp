#include "hub/cached_models.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "checkpoint/gguf_file.h"
#include "hub/gather.h"

namespace lanner {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> cached_repositories(const fs::path& cache) {
  constexpr std::string_view kPrefix = "models--";
  std::vector<std::string> ids;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(cache, ignored)) {
    const std::string folder = entry.path().filename().string();
    const size_t dashes = folder.find("--", kPrefix.size());
    if (!folder.starts_with(kPrefix) || dashes == folder.npos) continue;
    const std::string id =
        folder.substr(kPrefix.size(), dashes - kPrefix.size()) + '/' + folder.substr(dashes + 2);
    if (parse_model_id(id)) ids.push_back(id);
  }
  return ids;
}

// Each is taken from the first revision that has all of it, as a command would take it offline.
std::vector<CachedModel> runnable_models(Repository& repository, ModelId id,
                                         const std::vector<Revision>& revisions) {
  std::vector<CachedModel> models;
  std::set<std::string> found;
  for (const Revision& revision : revisions) {
    std::vector<std::string> tags = gguf_tags(revision.files);
    if (!has_only_gguf(revision.files)) tags.emplace_back();
    for (const std::string& tag : tags) {
      if (found.contains(tag)) continue;
      id.tag = tag;
      try {
        const fs::path path =
            gather_files(repository, revision, tag, Fetch::Everything, FileSource::Cache);
        models.push_back({id, path, summarize_model(path)});
        found.insert(tag);
      } catch (const std::exception&) {
        continue;  // a cache has many things that are not for lanner
      }
    }
  }
  return models;
}

// The files to delete from one revision. Whatever is no model goes with the last model.
FileNames files_to_remove(const Revision& revision, const ModelId& id) {
  FileNames doomed, kept = revision.files;
  if (id.tag.empty() && !has_only_gguf(revision.files)) {
    doomed = revision.files;
    std::erase_if(doomed, [](const std::string& name) { return name.ends_with(".gguf"); });
  } else {
    for (const std::string& part : choose_gguf(revision.files, id.tag, id.repository)) {
      doomed.insert(part);
    }
  }
  for (const std::string& name : doomed) kept.erase(name);
  const bool keeps_a_model = !gguf_tags(kept).empty() || !unindexed_safetensors(kept).empty();
  return keeps_a_model ? doomed : revision.files;
}

}  // namespace

std::vector<CachedModel> CacheScanner::scan() {
  std::map<std::string, Seen> now;
  for (const std::string& name : cached_repositories(settings_.cache)) {
    std::vector<std::string> branches = Repository({name}, settings_).other_revisions();
    branches.emplace_back(kMainBranch);
    for (const std::string& branch : branches) {
      const ModelId id{.repository = name, .revision = branch};
      Repository repository(id, settings_);
      Seen& seen = now[id.spelling()] = {repository.cached_revisions(/*with_headers=*/false)};
      const auto before = seen_.find(id.spelling());
      const bool is_same = before != seen_.end() && before->second.revisions == seen.revisions;
      seen.models =
          is_same ? before->second.models : runnable_models(repository, id, seen.revisions);
    }
  }
  seen_ = std::move(now);

  std::vector<CachedModel> models;
  for (const auto& [name, seen] : seen_) {
    models.insert(models.end(), seen.models.begin(), seen.models.end());
  }
  std::ranges::sort(models, {}, [](const CachedModel& model) { return model.id.spelling(); });
  return models;
}

const CachedModel* find_among(const std::vector<CachedModel>& models, std::string_view name) {
  const std::optional<ModelId> id = parse_model_id(name);
  if (!id) return nullptr;
  std::map<std::string, const CachedModel*> by_file;
  FileNames files;
  for (const CachedModel& model : models) {
    if (model.id.repository != id->repository || model.id.revision != id->revision) continue;
    if (model.id.tag == id->tag) return &model;
    if (!model.summary.is_gguf) continue;
    by_file[model.path.filename().string()] = &model;
    files.insert(model.path.filename().string());
  }
  try {
    return by_file.at(choose_gguf(files, id->tag, id->repository).front());
  } catch (const Error&) {
    return nullptr;
  }
}

int64_t remove_cached_model(std::string_view model) try {
  const std::optional<ModelId> id = parse_model_id(model);
  if (!id) {
    fail(
        "{} is no Hugging Face id; only models in the cache are deleted, as `lanner list` names "
        "them",
        model);
  }
  const HubSettings settings = HubSettings::from_environment();
  const Repository repository(*id, settings);
  std::string reason;
  std::optional<int64_t> bytes;
  for (const Revision& revision : repository.cached_revisions(/*with_headers=*/true)) {
    FileNames files;
    try {
      files = files_to_remove(revision, *id);
    } catch (const Error& error) {
      if (reason.empty()) reason = str(" ({})", error.what());
      continue;
    }
    bytes = bytes.value_or(0) + repository.remove(revision, files);
  }
  // A download that never finished has left a folder with no revision.
  if (const auto rest = repository.remove_if_unused()) bytes = bytes.value_or(0) + *rest;
  if (!bytes) fail("{} is not in the cache {}{}", model, settings.cache.string(), reason);
  return *bytes;
} catch (const fs::filesystem_error& error) {
  fail("cannot delete {}: {}", error.path1().string(), error.code().message());
}

}  // namespace lanner
