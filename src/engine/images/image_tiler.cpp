#include "engine/images/image_tiler.h"

#include <string_view>

#include "base/error.h"
#include "engine/run/cache_owner.h"
#include "models/vision/tower.h"

namespace lanner {
namespace {

template <class Array>
std::string_view bytes_in(const Array& array) {
  return {reinterpret_cast<const char*>(array.data()), sizeof array};
}

}  // namespace

int64_t TiledImage::bytes() const {
  int64_t total = 0;
  for (const Image& tile : tiles) total += std::ssize(tile.pixels);
  return total;
}

ImageTiler::ImageTiler(std::shared_ptr<const Tower> tower, const TilerOptions& options)
    : tower_(std::move(tower)),
      reuses_(options.reuses),
      recent_(reuses_ ? options.kept_bytes : 0) {}

TiledImages ImageTiler::tile(std::span<const ImageFile> files, CacheScope scope,
                             MemoryLease& memory) {
  if (!reuses_) scope = {++requests_};
  TiledImages images;
  for (const ImageFile& file : files) memory.spend(images.emplace_back(tile(file, scope))->bytes());
  return images;
}

std::shared_ptr<const TiledImage> ImageTiler::tile(const ImageFile& file, const CacheScope& scope) {
  const ImageSize size = file.size();
  const CacheScope file_key =
      cache_scope_of(str("{}{}x{}", bytes_in(scope), size.width, size.height), file.bytes());
  std::unique_lock lock(mutex_);
  if (auto known = recent_.find(file_key)) return known;
  lock.unlock();

  decoders_.acquire();
  const auto release = [](auto* semaphore) { semaphore->release(); };
  const std::unique_ptr<decltype(decoders_), decltype(release)> turn(&decoders_);
  Image image = file.decode();
  const CacheScope key = cache_scope_of(bytes_in(scope), bytes_in(digest_of(image)));
  auto tiled = std::make_shared<const TiledImage>(
      TiledImage{key, tower_->cut_into_tiles(std::move(image), tower_->lay_out(size))});
  lock.lock();
  recent_.add(file_key, tiled, tiled->bytes());
  return tiled;
}

void set_scopes(std::span<PromptSpan> spans, CacheScope scope, const TiledImages& images) {
  for (PromptSpan& span : spans) {
    span.scope = scope =
        cache_scope_of(bytes_in(scope), str("{}{}", bytes_in(images[span.image]->key), span.first));
  }
}

}  // namespace lanner
