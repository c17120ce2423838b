#include "server/server.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <thread>

#include "base/log.h"
#include "base/option_name.h"
#include "base/os/memory.h"
#include "base/os/process.h"
#include "server/http/tls.h"
#include "server/router.h"

namespace lanner {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kTimeToSendErrors = 2s;
constexpr auto kTrimInterval = 2s;

std::atomic<int> signals_received = 0;

template <class Condition>
void wait_until(Clock::time_point deadline, Condition condition) {
  while (!condition() && Clock::now() < deadline) std::this_thread::sleep_for(100ms);
}

// Else the allocator keeps the memory of the largest request that each of its heaps has served.
void return_freed_memory_until_signalled() {
  return_large_blocks_at_once();
  while (signals_received == 0) {
    trim_heaps();
    wait_until(Clock::now() + kTrimInterval, [] { return signals_received > 0; });
  }
}

// Requests that begin later are not waited for, or a busy client could put off the end for ever.
void drain(Router& router, const HttpServer& http, ModelPool& pool, int seconds) {
  router.begin_draining();
  const auto done = [&http, began = Clock::now()] { return !http.is_answering(began); };
  if (!done()) {
    log_info(str("finishing the open requests, for up to {} s; signal again to stop now", seconds));
  }
  wait_until(Clock::now() + seconds * 1s, [&] { return done() || signals_received > 1; });
  pool.cancel_all();
  wait_until(Clock::now() + kTimeToSendErrors, done);
}

std::string what_is_served(ServerState& state) {
  if (!state.catalog.has_sole_model()) {
    const auto count = std::ranges::count(state.catalog.cards(), "", &ModelCard::adapter);
    return str("{} model{}, loaded on demand,", count, count == 1 ? "" : "s");
  }
  const ModelStatus model = state.pool.statuses().front();
  return str("{} on {}, with a context of {} tokens,", model.card.name, model.device.name,
             model.memory.limits.context);
}

}  // namespace

void serve(ServerOptions options) {
  options.access.settle_keys();
  share_heaps_if_address_space_is_limited();
  std::optional<TlsIdentity> tls;
  if (!options.certificate_file.empty())
    tls.emplace(options.certificate_file, options.private_key_file);
  set_log_format(options.log_format);
  const BackgroundLog background_log;
  // A taken port should fail now, not after a long load; but until the model is ready, clients
  // should be refused rather than kept waiting.
  options.access.bound_to_loopback = HttpServer(options.host, options.port).is_loopback();
  if (!options.access.bound_to_loopback && options.access.api_keys.empty()) {
    log_warning(str("anyone who can reach {} may use this server; see {}", options.host,
                    option_name("api_key")));
  }

  ServerState state(options.serving);
  Router router(state, options.access);
  HttpServer http(options.host, options.port, tls ? &*tls : nullptr);
  count_stop_signals(signals_received);
  http.start([&](const ServerRequest& request) { return router.handle(request); });
  log_info(str("serving {} at {}", what_is_served(state), http.url()));

  return_freed_memory_until_signalled();
  drain(router, http, state.pool, options.drain_seconds);
  if (http.stop()) return;
  flush_log();
  std::_Exit(0);  // a stalled client must not hold up the exit
}

}  // namespace lanner
