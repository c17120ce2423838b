#pragma once

#include <chrono>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

namespace lanner {

struct ResponseStoreOptions {
  bool is_on = true;
  int64_t max_bytes = 256 << 20;
  int lifetime_seconds = 24 * 3600;
};

// Each holds its whole conversation, so it can be continued when those before it have gone.
struct StoredResponse {
  std::string id;
  std::vector<std::string> output_ids;
  std::string owner;  // the API key
  std::string input;  // a JSON list of items
  std::string response;
};

// Responses in memory, for previous_response_id. The oldest go first, when they expire or there is
// no room. Any thread may call any method.
class ResponseStore {
 public:
  explicit ResponseStore(const ResponseStoreOptions& options) : options_(options) {}

  // No response may push out more than a quarter of the others.
  bool takes(size_t bytes) const;
  void add(StoredResponse response);
  // By its own id, or that of one of its output items. Null unless it is this owner's.
  std::shared_ptr<const StoredResponse> find(const std::string& id, const std::string& owner);
  void erase(const std::string& id);

 private:
  struct Kept {
    std::shared_ptr<const StoredResponse> response;
    std::chrono::steady_clock::time_point expiry;
    int64_t bytes;
  };

  void drop(std::list<Kept>::iterator kept);
  void drop_oldest();

  const ResponseStoreOptions options_;
  std::mutex mutex_;
  std::list<Kept> kept_;  // oldest first
  std::unordered_map<std::string, std::list<Kept>::iterator> by_id_;
  int64_t bytes_ = 0;
};

}  // namespace lanner
