#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "server/calls/metrics.h"
#include "server/dialects.h"
#include "server/http/access.h"
#include "server/http/http.h"
#include "server/server_state.h"

namespace lanner {

class Call;

// Checks, routes, answers and logs each HTTP request. Any thread may call any method.
class Router {
 public:
  Router(ServerState& state, Access access) : state_(state), access_(std::move(access)) {}

  ServerResponse handle(const ServerRequest& request);

  // From now on, new work and /health get 503.
  void begin_draining();

 private:
  struct Route;

  static const Route& find_route(const ServerRequest& request);
  ServerResponse answer(const ServerRequest& request, const std::shared_ptr<Call>& call);
  static ServerResponse generate(Translation translation, const ServerRequest& request,
                                 const std::shared_ptr<Call>& call);
  ServerResponse health() const;
  ServerResponse metrics() const;
  ServerResponse openapi() const;

  ServerState& state_;
  const Access access_;
  Metrics metrics_;
  std::atomic<bool> draining_ = false;
};

}  // namespace lanner
