#include "server/server.h"

#include <malloc.h>

#include <csignal>
#include <cstdlib>
#include <thread>

#include "base/log.h"
#include "server/api.h"

namespace lanner {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kTimeToSendErrors = 2s;
constexpr auto kTrimInterval = 2s;
constexpr int kLargeBlockBytes = 1 << 20;
constexpr int kSpareBytesPerHeap = 128 << 10;

std::atomic<int> signals_received = 0;

void count_signals() {
  struct sigaction action{};
  action.sa_handler = [](int) { ++signals_received; };
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
  sigaction(SIGINT, &action, nullptr);
}

template <class Condition>
void wait_until(Clock::time_point deadline, Condition condition) {
  while (!condition() && Clock::now() < deadline) std::this_thread::sleep_for(100ms);
}

// Left to itself, glibc keeps the memory of the largest request that each of its heaps has served,
// and it has eight heaps for each core. Fixed thresholds make it give back large blocks at once;
// trimming gives back the many small ones of a large JSON body.
void return_freed_memory_until_signalled() {
  mallopt(M_MXFAST, 0);  // blocks in fast bins keep a thread's heap from shrinking
  mallopt(M_MMAP_THRESHOLD, kLargeBlockBytes);
  mallopt(M_TRIM_THRESHOLD, kSpareBytesPerHeap);  // malloc_trim skips the top of a thread's heap
  while (signals_received == 0) {
    malloc_trim(0);
    wait_until(Clock::now() + kTrimInterval, [] { return signals_received > 0; });
  }
}

void drain(Api& api, Engine& engine, int seconds) {
  api.begin_draining();
  if (api.busy()) {
    log_info(str("finishing the open requests, for up to {} s; signal again to stop now", seconds));
  }
  wait_until(Clock::now() + seconds * 1s, [&] { return !api.busy() || signals_received > 1; });
  engine.cancel_all();
  wait_until(Clock::now() + kTimeToSendErrors, [&] { return !api.busy(); });
}

}  // namespace

void serve(const EngineOptions& engine_options, ServerOptions options) {
  // A taken port should fail now, not after a long load; but until the model is ready, clients
  // should be refused rather than kept waiting.
  options.access.bound_to_loopback = HttpServer(options.host, options.port).is_loopback();
  if (!options.access.bound_to_loopback && options.access.api_key.empty()) {
    log_warning(str("anyone who can reach {} may use this server; see --api-key", options.host));
  }

  Engine engine(engine_options);
  Api api(engine, options.model_name, options.access);
  HttpServer http(options.host, options.port);
  count_signals();
  http.start([&](const ServerRequest& request) { return api.handle(request); });
  log_info(str("serving {} on {}, with a context of {} tokens, at {}", options.model_name,
               engine.device().name, engine.context(), http.url()));

  return_freed_memory_until_signalled();
  drain(api, engine, options.drain_seconds);
  if (!http.stop()) std::_Exit(0);  // a stalled client must not hold up the exit
}

}  // namespace lanner
