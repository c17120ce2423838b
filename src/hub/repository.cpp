#include "hub/repository.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <set>

#include "base/ascii.h"
#include "base/json.h"
#include "base/log.h"
#include "base/os/input_file.h"
#include "base/os/open_file.h"
#include "base/os/output_file.h"
#include "base/os/process.h"
#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"

namespace lanner {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxListingBytes = 64 << 20;

// The server chooses commits and ETags, and both become names of files.
bool is_plain_name(std::string_view name) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) || c == '-' || c == '_'; };
  return !name.empty() && name.size() <= 128 && std::ranges::all_of(name, is_plain);
}

void add_files(const fs::path& folder, FileNames& files) {
  std::error_code ignored;
  for (const auto& entry : fs::recursive_directory_iterator(folder, ignored)) {
    if (entry.is_regular_file(ignored))
      files.insert(entry.path().lexically_relative(folder).generic_string());
  }
}

void link_blob(const fs::path& blob, const fs::path& link) {
  std::error_code error;
  fs::create_directories(link.parent_path(), error);
  if (fs::exists(link, error)) return;
  fs::remove(link, error);  // a link to nowhere
  fs::create_symlink(blob.lexically_relative(link.parent_path()), link, error);
  if (error) fs::rename(blob, link, error);  // on a file system without links
  if (error) fail("cannot write {}: {}", link.string(), error.message());
}

// Deletes a file or a folder, and returns the bytes of its files. A link counts as nothing.
int64_t remove_counting(const fs::path& path) {
  const fs::file_status status = link_target(path) ? fs::file_status() : fs::status(path);
  auto bytes = static_cast<int64_t>(fs::is_regular_file(status) ? fs::file_size(path) : 0);
  if (fs::is_directory(status)) {
    const std::vector<fs::path> entries(fs::directory_iterator(path), {});
    for (const fs::path& entry : entries) bytes += remove_counting(entry);
  }
  fs::remove(path);
  return bytes;
}

std::set<fs::path> linked_blobs(const fs::path& snapshots) {
  std::set<fs::path> names;
  if (!fs::exists(snapshots)) return names;
  for (const auto& entry : fs::recursive_directory_iterator(snapshots)) {
    if (const auto blob = link_target(entry.path())) names.insert(blob->filename());
  }
  return names;
}

}  // namespace

Repository::Repository(const ModelId& id, const HubSettings& settings)
    : id_(id.repository), branch_(id.revision), settings_(settings) {
  const size_t slash = id_.find('/');
  folder_ = settings.cache / str("models--{}--{}", id_.substr(0, slash), id_.substr(slash + 1));
}

fs::path Repository::snapshot(const Revision& revision) const {
  return folder_ / "snapshots" / revision.commit;
}

fs::path Repository::header(const Revision& revision, const std::string& name) const {
  return folder_ / "headers" / revision.commit / name;
}

std::map<std::string, std::string> Repository::read_refs() const {
  FileNames names;
  add_files(folder_ / "refs", names);
  std::map<std::string, std::string> commits;
  for (const std::string& name : names) {
    const fs::path ref = folder_ / "refs" / name;
    if (can_read(ref)) commits[name] = without_outer_spaces(InputFile(ref).text(0, 1024));
  }
  return commits;
}

std::vector<std::string> Repository::other_revisions() const {
  std::map<std::string, std::string> refs = read_refs();
  const std::string main = refs[std::string(kMainBranch)];
  std::vector<std::string> names;
  for (const auto& [name, commit] : refs) {
    if (commit != main && parse_model_id(id_ + '@' + name)) names.push_back(name);
  }
  return names;
}

std::vector<Revision> Repository::cached_revisions(bool with_headers) const {
  std::map<std::string, FileNames> by_commit;
  std::map<std::string, fs::file_time_type> age;
  std::error_code ignored;
  for (const std::string_view kind : {"headers", "snapshots"}) {
    if (kind == "headers" && !with_headers) continue;
    for (const auto& entry : fs::directory_iterator(folder_ / kind, ignored)) {
      const std::string commit = entry.path().filename().string();
      add_files(entry.path(), by_commit[commit]);
      age[commit] = entry.last_write_time(ignored);
    }
  }
  const std::map<std::string, std::string> refs = read_refs();
  const std::string current = refs.contains(branch_) ? refs.at(branch_) : branch_;
  age[current] = fs::file_time_type::max();
  std::vector<Revision> revisions;
  for (auto& [commit, files] : by_commit) {
    const auto names_it = [&wanted = commit](const auto& ref) { return ref.second == wanted; };
    if (commit == current || (branch_ == kMainBranch && std::ranges::none_of(refs, names_it))) {
      revisions.push_back({commit, std::move(files)});
    }
  }
  std::ranges::sort(revisions, std::greater(), [&](const Revision& r) { return age.at(r.commit); });
  return revisions;
}

HttpResponse Repository::ask(const HttpRequest& request) {
  if (!http_) http_.emplace(settings_);
  try {
    return http_->send(request);
  } catch (const ServerBusy& error) {
    fail<ServerBusy>("cannot get {} from {} now: {}; try later", id_, settings_.endpoint,
                     error.what());
  } catch (const NetworkError& error) {
    fail<NetworkError>("cannot reach {} for {}: {}; check the network, or give a local path",
                       settings_.endpoint, id_, error.what());
  }
}

void Repository::require_success(const HttpResponse& response, std::string_view what) const {
  if (response.ok()) return;
  const std::string_view advice = settings_.token.empty()
                                      ? "set HF_TOKEN to a token that may read it, and leave "
                                        "HF_HUB_DISABLE_IMPLICIT_TOKEN unset"
                                      : "check that HF_TOKEN may read it";
  if (response.header("x-error-code") == "GatedRepo") {
    fail("{} is gated: accept its terms at {}/{}, and {}", id_, settings_.endpoint, id_, advice);
  }
  if (response.status == 401 || response.status == 404) {
    fail(
        "{} was not found here or at {} (HTTP status {}); check the name, and if it is private, {}",
        what, settings_.endpoint, response.status, advice);
  }
  if (response.status == 403) {
    fail("{} refused access to {} (HTTP status 403); if it is gated or private, {}",
         settings_.endpoint, what, advice);
  }
  fail("{} answered with HTTP status {} for {}", settings_.endpoint, response.status, what);
}

Revision Repository::newest_revision(int patience_seconds) {
  std::string url = str("{}/api/models/{}/revision/", settings_.endpoint, id_);
  for (const char c : branch_) url += c == '/' ? "%2F" : std::string(1, c);
  std::string body;
  const auto receive = [&](const HttpResponse&, std::string_view piece) {
    return body.append(piece).size() < kMaxListingBytes;
  };
  require_success(ask({.url = url, .patience_seconds = patience_seconds, .receive = receive}),
                  ModelId{.repository = id_, .revision = branch_}.spelling());

  const Config listing(parse_json(body, url), url);
  Revision revision{.commit = listing.string("sha")};
  if (!is_plain_name(revision.commit)) listing.reject("sha", "is not a commit");
  if (!listing.has("siblings")) listing.reject("siblings", "is missing");
  for (const Json& sibling : listing.json().at("siblings")) {
    const std::string name = Config(sibling, url).string("rfilename");
    if (stays_in_folder(name)) revision.files.insert(name);
  }
  return revision;
}

std::string Repository::describe(Download& job) {
  // A large file's redirect describes it already; its storage host need not answer HEAD.
  HttpRequest request{.url = job.url,
                      .head = true,
                      .follow_redirects = false,
                      .patience_seconds = settings_.answer_seconds};
  HttpResponse response = ask(request);
  const bool redirected = response.status >= 300 && response.status < 400;
  if (!redirected) {
    require_success(response, job.label);
  } else if (response.header("x-linked-size").empty() || response.header("x-linked-etag").empty()) {
    request.follow_redirects = true;
    response = ask(request);
    require_success(response, job.label);
  }
  const auto either = [&](const char* preferred, const char* other) {
    return response.header(response.headers.contains(preferred) ? preferred : other);
  };
  std::string etag = either("x-linked-etag", "etag");
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  const std::string size = either("x-linked-size", "content-length");
  const auto parsed = std::from_chars(size.data(), size.data() + size.size(), job.bytes);
  if (!is_plain_name(etag) || parsed.ec != std::errc() || job.bytes < 0) {
    fail("{} gave no usable ETag and size for {}", settings_.endpoint, job.label);
  }
  if (etag.size() == 64 && etag.find_first_not_of("0123456789abcdef") == etag.npos)
    job.sha256 = etag;
  return etag;
}

void Repository::fetch(const Revision& revision, const std::string& name, Download job) {
  job.url =
      str("{}/{}/resolve/{}/{}", settings_.endpoint, id_, revision.commit, escape_url_path(name));
  job.label = str("{}/{}", id_, name);
  job.patience_seconds = settings_.stall_seconds;
  const std::string etag = describe(job);
  const fs::path link = snapshot(revision) / name, blob = folder_ / "blobs" / etag;
  if (fs::exists(link) && is_as_published(link, job)) return;

  OutputFile lock(settings_.cache / ".locks" / folder_.filename() / (etag + ".lock"));
  if (!lock.lock(/*wait=*/false)) {
    log_info(str("Waiting for another program that is downloading {}", job.label));
    lock.lock(/*wait=*/true);
  }
  // huggingface_hub calls a repository corrupt if it lacks this folder, even an empty one.
  fs::create_directories(folder_ / "snapshots");
  for (const fs::path& path : {blob, link}) {
    if (!fs::exists(path) || is_as_published(path, job)) continue;
    log_warning(str("the cached {} is not as it was published, and will be replaced", job.label));
    fs::remove(path);
  }
  if (fs::exists(link)) return;
  if (job.beginning_only && !fs::exists(blob)) return download(*http_, job, header(revision, name));
  if (!fs::exists(blob)) download(*http_, job, blob);
  link_blob(blob, link);
}

void Repository::mark_as_current(const Revision& revision) const {
  if (read_refs()[branch_] == revision.commit || !fs::exists(snapshot(revision))) return;
  if (!can_write(folder_)) return;  // a shared cache may be read-only
  const fs::path path = folder_ / "refs" / branch_;
  fs::create_directories(path.parent_path());
  OutputFile ref(folder_ / "ref.incomplete");
  ref.lock(/*wait=*/true);
  ref.clear();
  ref.append(revision.commit);
  ref.publish(path);
}

// At every step the cache is one that huggingface_hub accepts: a ref goes before its snapshot, and
// a link before its blob.
int64_t Repository::remove(const Revision& revision, const FileNames& files) const {
  const fs::path snapshots = folder_ / "snapshots";
  std::set<fs::path> blobs = linked_blobs(snapshots);
  int64_t bytes = 0;
  if (files == revision.files) {
    for (const auto& [name, commit] : read_refs()) {
      if (commit == revision.commit) fs::remove(folder_ / "refs" / name);
    }
    for (const char* kind : {"snapshots", "headers", ".no_exist"}) {
      bytes += remove_counting(folder_ / kind / revision.commit);
    }
  }
  for (const std::string& name : files) {
    bytes += remove_counting(snapshot(revision) / name) + remove_counting(header(revision, name));
  }
  for (const fs::path& name : linked_blobs(snapshots)) blobs.erase(name);
  for (const fs::path& name : blobs) {
    if (is_plain_name(name.string())) bytes += remove_counting(folder_ / "blobs" / name);
  }
  return bytes;
}

std::optional<int64_t> Repository::remove_if_unused() const {
  const auto has_any = [&](const char* kind) {
    return fs::exists(folder_ / kind) && !fs::is_empty(folder_ / kind);
  };
  if (!fs::exists(folder_) || has_any("snapshots") || has_any("headers")) return std::nullopt;
  return remove_counting(folder_);
}

}  // namespace lanner
