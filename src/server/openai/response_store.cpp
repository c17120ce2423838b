#include "server/openai/response_store.h"

#include <utility>

namespace lanner {
namespace {

constexpr int64_t kBytesOfAnId = 256;  // with its place in the index

}  // namespace

bool ResponseStore::takes(size_t bytes) const {
  return options_.is_on && std::cmp_less_equal(bytes, options_.max_bytes / 4);
}

void ResponseStore::add(StoredResponse response) {
  response.input.shrink_to_fit();
  const int64_t bytes = std::ssize(response.input) + std::ssize(response.response) +
                        std::ssize(response.owner) +
                        (2 + std::ssize(response.output_ids)) * kBytesOfAnId;
  const auto shared = std::make_shared<const StoredResponse>(std::move(response));
  const std::lock_guard lock(mutex_);
  const auto expiry =
      std::chrono::steady_clock::now() + std::chrono::seconds(options_.lifetime_seconds);
  const auto kept = kept_.insert(kept_.end(), {shared, expiry, bytes});
  bytes_ += bytes;
  by_id_[shared->id] = kept;
  for (const std::string& id : shared->output_ids) by_id_[id] = kept;
  drop_oldest();
}

std::shared_ptr<const StoredResponse> ResponseStore::find(const std::string& id,
                                                          const std::string& owner) {
  const std::lock_guard lock(mutex_);
  drop_oldest();
  const auto found = by_id_.find(id);
  if (found == by_id_.end() || found->second->response->owner != owner) return nullptr;
  return found->second->response;
}

void ResponseStore::erase(const std::string& id) {
  const std::lock_guard lock(mutex_);
  if (const auto found = by_id_.find(id); found != by_id_.end()) drop(found->second);
}

void ResponseStore::drop(std::list<Kept>::iterator kept) {
  by_id_.erase(kept->response->id);
  for (const std::string& id : kept->response->output_ids) by_id_.erase(id);
  bytes_ -= kept->bytes;
  kept_.erase(kept);
}

void ResponseStore::drop_oldest() {
  const auto now = std::chrono::steady_clock::now();
  while (!kept_.empty() && (bytes_ > options_.max_bytes || kept_.front().expiry <= now)) {
    drop(kept_.begin());
  }
}

}  // namespace lanner
