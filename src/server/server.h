#pragma once

#include <string>

#include "base/log_format.h"
#include "server/http/access.h"
#include "server/server_state.h"

namespace lanner {

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8000;
  std::string certificate_file, private_key_file;  // for TLS
  LogFormat log_format = LogFormat::Text;
  ServingOptions serving;
  Access access;
  int drain_seconds = 30;
};

// Serves until SIGTERM or SIGINT. Running requests may then finish, until
// the drain time passes or a second signal comes.
void serve(ServerOptions options);

}  // namespace lanner
