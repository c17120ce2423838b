#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "hub/download.h"
#include "hub/file_choice.h"
#include "hub/model_id.h"

namespace lanner {

struct Revision {
  std::string commit;
  FileNames files;

  bool operator==(const Revision&) const = default;
};

// One branch, git tag or commit of a model repository, on the hub and in Hugging Face's cache,
// where it is laid out so:
//
//   models--OWNER--NAME/blobs/ETAG               a file's contents
//   models--OWNER--NAME/snapshots/COMMIT/FILE    a link to its blob
//   models--OWNER--NAME/refs/BRANCH              its current COMMIT
//   .locks/models--OWNER--NAME/ETAG.lock         held while the blob downloads
//
// lanner adds headers/COMMIT/FILE beside snapshots: the beginning of a GGUF, for its tokenizer.
class Repository {
 public:
  Repository(const ModelId& id, const HubSettings& settings);

  const std::string& id() const { return id_; }
  const std::string& branch() const { return branch_; }
  std::filesystem::path snapshot(const Revision& revision) const;
  std::filesystem::path header(const Revision& revision, const std::string& name) const;

  // What the cache holds of the current commit. For main, the commits that no other branch names
  // follow, newest first.
  std::vector<Revision> cached_revisions(bool with_headers) const;
  // The cached branches, git tags and commits, but for those that are the same as main.
  std::vector<std::string> other_revisions() const;

  Revision newest_revision(int patience_seconds);
  // Downloads the file, unless the cache has it as the hub describes it.
  // `job` says how to inspect the file, and whether only its header is wanted.
  void fetch(const Revision& revision, const std::string& name, Download job = {});
  // Points the branch at it, so that it is the first choice offline.
  void mark_as_current(const Revision& revision) const;

  // Deletes these files, each blob that nothing else links to, and with the last file the revision.
  // Returns the bytes that this frees.
  int64_t remove(const Revision& revision, const FileNames& files) const;
  // The same for the whole folder, with any unfinished downloads, if it has no revision left.
  std::optional<int64_t> remove_if_unused() const;

 private:
  HttpResponse ask(const HttpRequest& request);
  void require_success(const HttpResponse& response, std::string_view what) const;
  // Fills in the job's size and checksum, and returns the blob's name.
  std::string describe(Download& job);
  // From each cached branch to its commit.
  std::map<std::string, std::string> read_refs() const;

  std::string id_, branch_;
  const HubSettings& settings_;
  std::filesystem::path folder_;
  std::optional<HttpClient> http_;  // not started for a model that is offline
};

}  // namespace lanner
