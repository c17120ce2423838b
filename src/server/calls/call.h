#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "server/calls/exchange.h"
#include "server/calls/metrics.h"
#include "server/server_state.h"

namespace lanner {

inline constexpr int kClientLeft = 499;  // nginx's status for it; only logs and metrics see it

// One request, from its arrival to its last byte, when it is logged and counted.
class Call {
 public:
  Call(ServerState& state, Metrics& metrics, const ServerRequest& request);
  ~Call();

  // Waits for the model, which then stays loaded while this lives.
  ServedModel open(const ModelCard& card, const KeepWaiting& keep_waiting,
                   std::optional<double> idle_seconds);
  Exchange& start(Translation translation);

  // What to tell the client of the exception that is being handled.
  ApiError note_current_error();

  const std::string id;
  const ErrorShape dialect;
  std::string api_key;
  std::string_view route = "other";
  int status = kClientLeft;
  std::optional<int64_t> retrieved_tokens;

 private:
  double seconds_so_far() const;
  void record();

  ServerState& state_;
  Metrics& metrics_;
  const std::chrono::steady_clock::time_point arrived_ = std::chrono::steady_clock::now();
  std::string method_, path_, model_, adapter_, reason_;
  double load_seconds_ = 0;
  std::optional<ModelPool::Lease> lease_;
  std::optional<Exchange> exchange_;
};

}  // namespace lanner
