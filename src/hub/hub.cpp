#include "hub/hub.h"

#include <optional>

#include "base/json.h"
#include "base/log.h"
#include "hub/gather.h"
#include "hub/model_id.h"
#include "models/files/adapter_file.h"
#include "models/model.h"
#include "text/chat/chat_template.h"
#include "text/tokenizer/tokenizer.h"

namespace lanner {
namespace {

namespace fs = std::filesystem;

// A model that is in the cache is not kept waiting for long by a hub that is silent or busy.
constexpr int kPatienceIfCachedSeconds = 3;

// The reason, if the files would fail to load. No matrix is read.
std::optional<std::string> why_it_cannot_run(const fs::path& path, Fetch fetch) try {
  if (fetch == Fetch::Adapter) {
    read_adapter(path);
    return std::nullopt;
  }
  const ModelFiles files(path);
  Tokenizer::load(files);
  files.generation_defaults();
  if (fetch != Fetch::TextOnly) build_model(files);
  return std::nullopt;
} catch (const Error& error) {
  return error.what();
}

// A model loads without a usable template, so this is a check of its own.
std::optional<std::string> why_it_cannot_chat(const fs::path& path) try {
  const ModelFiles files(path);
  const Json message = {{"role", "user"}, {"content", "Hi"}};
  ChatTemplate::load(files, Tokenizer::load(files)).render({{"messages", Json::array({message})}});
  return std::nullopt;
} catch (const Error& error) {
  return error.what();
}

// Chooses between a model's newest revision and its cached copy.
class Locator {
 public:
  Locator(const ModelId& id, std::string_view model, Fetch fetch)
      : model_(model), tag_(id.tag), fetch_(fetch), repository_(id, settings_) {}

  fs::path locate(bool offline) {
    settings_.offline |= offline;
    const std::optional<Copy> cached = find_cached(fetch_);
    // A commit never changes.
    if (cached && cached->revision.commit == repository_.branch() && fetch_ != Fetch::Checked) {
      return cached->path;
    }
    if (settings_.offline) {
      if (cached) return cached->path;
      fail(
          "{} is not a local path, the cache {} has no whole copy of it{}, and HF_HUB_OFFLINE "
          "forbids a download",
          model_, settings_.cache.string(), cache_fault_);
    }
    if (!cached) return adopt(fetch_checked(repository_.newest_revision(settings_.answer_seconds)));

    settings_.retry_seconds = kPatienceIfCachedSeconds;
    try {
      return refresh(*cached);
    } catch (const std::exception& error) {
      // A repair that failed has removed the damaged file.
      if (!whole_copy_of(cached->revision, fetch_)) throw;
      log_warning(str("using the cached copy of {}, revision {}: {}", model_,
                      cached->revision.commit, error.what()));
      return cached->path;
    }
  }

 private:
  struct Copy {
    Revision revision;
    fs::path path;
  };

  std::optional<Copy> whole_copy_of(const Revision& revision, Fetch fetch) try {
    return Copy{revision, gather_files(repository_, revision, tag_, fetch, FileSource::Cache)};
  } catch (const Error& error) {
    if (cache_fault_.empty()) cache_fault_ = str(" ({})", error.what());
    return std::nullopt;
  }

  std::optional<Copy> find_cached(Fetch fetch) {
    for (const Revision& revision : repository_.cached_revisions(fetch == Fetch::TextOnly)) {
      if (std::optional<Copy> copy = whole_copy_of(revision, fetch)) return copy;
    }
    return std::nullopt;
  }

  Copy fetch_checked(const Revision& revision) {
    return {revision,
            gather_files(repository_, revision, tag_, fetch_, FileSource::HubForEachFile)};
  }

  fs::path refresh(const Copy& cached) {
    const Revision newest = repository_.newest_revision(kPatienceIfCachedSeconds);
    if (newest.commit != cached.revision.commit) return update(cached, newest);
    if (fetch_ == Fetch::Checked) return adopt(fetch_checked(newest));
    return adopt(
        {newest, gather_files(repository_, newest, tag_, fetch_, FileSource::HubForMissing)});
  }

  fs::path update(const Copy& cached, const Revision& newest) {
    log_info(str("Updating {} to revision {}", model_, newest.commit));
    const Copy fetched = fetch_checked(newest);
    std::optional<std::string> fault = why_it_cannot_run(fetched.path, fetch_);
    if (!fault && !why_it_cannot_chat(cached.path)) fault = why_it_cannot_chat(fetched.path);
    if (!fault || why_it_cannot_run(cached.path, fetch_)) return adopt(fetched);
    adopt(cached);  // or else the new one, being whole, could pass for the cached copy next time
    fail("revision {} cannot be run: {}", newest.commit, *fault);
  }

  // Makes it the cache's current revision, unless it has no weights and another revision has.
  fs::path adopt(const Copy& copy) {
    if (fetch_ != Fetch::TextOnly || !find_cached(Fetch::Everything)) {
      repository_.mark_as_current(copy.revision);
    }
    return copy.path;
  }

  const std::string model_, tag_;
  const Fetch fetch_;
  HubSettings settings_ = HubSettings::from_environment();
  Repository repository_;
  std::string cache_fault_;  // what the first revision that was tried lacks, in brackets
};

fs::path locate(std::string_view model, Fetch fetch, bool offline) {
  std::error_code ignored;
  if (fs::exists(fs::symlink_status(model, ignored))) return model;
  const std::optional<ModelId> id = parse_model_id(model);
  if (!id && fetch == Fetch::Adapter) {
    fail(
        "{}: no such file or folder; an adapter is a PEFT folder, a GGUF file or a Hugging Face id",
        model);
  }
  if (!id) {
    fail(
        "{}: no such file or folder; a model is a folder, a GGUF file, or a Hugging Face id such "
        "as HuggingFaceTB/SmolLM2-135M-Instruct{}",
        model, advice_on_short_name(model));
  }
  try {
    return Locator(*id, model, fetch).locate(offline);
  } catch (const fs::filesystem_error& error) {
    fail("cannot use {}: {}", error.path1().string(), error.code().message());
  }
}

}  // namespace

fs::path locate_model(std::string_view model, Fetch fetch) {
  return locate(model, fetch, /*offline=*/false);
}

fs::path locate_model_offline(std::string_view model) {
  return locate(model, Fetch::Everything, /*offline=*/true);
}

}  // namespace lanner
