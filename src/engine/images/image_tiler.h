#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <semaphore>
#include <span>
#include <vector>

#include "engine/images/recent_items.h"
#include "engine/run/memory_budget.h"
#include "media/image_file.h"
#include "scheduler/prompt_span.h"

namespace lanner {

struct Tower;

// An image as a tower takes it.
struct TiledImage {
  CacheScope key;  // a digest of its pixels, and of the scope that may reuse work on them
  std::vector<Image> tiles;

  int64_t bytes() const;
};

using TiledImages = std::vector<std::shared_ptr<const TiledImage>>;

struct TilerOptions {
  int64_t kept_bytes = 0;
  bool reuses = true;  // if not, no request gains by another's images
};

// Decodes and resizes images on the threads that bring them. Any number of those may share one.
class ImageTiler {
 public:
  ImageTiler(std::shared_ptr<const Tower> tower, const TilerOptions& options);

  // Counts the results in `memory`, and throws as that does, or InvalidRequest for a damaged file.
  TiledImages tile(std::span<const ImageFile> files, CacheScope scope, MemoryLease& memory);

 private:
  // A photo takes hundreds of megabytes while it is decoded, which no request's memory counts.
  static constexpr int kDecodedAtOnce = 4;

  std::shared_ptr<const TiledImage> tile(const ImageFile& file, const CacheScope& scope);

  std::shared_ptr<const Tower> tower_;
  bool reuses_;
  std::atomic<uint64_t> requests_ = 0;
  std::counting_semaphore<kDecodedAtOnce> decoders_{kDecodedAtOnce};
  std::mutex mutex_;
  RecentItems<TiledImage> recent_;  // by their files, which each turn of a chat sends again
};

// Gives each span a scope that stands for the request's, and for the pixels and places of all
// images up to its own.
void set_scopes(std::span<PromptSpan> spans, CacheScope scope, const TiledImages& images);

}  // namespace lanner
