#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "hub/settings.h"

namespace lanner {

// No answer came, or it broke off.
class NetworkError : public Error {
 public:
  using Error::Error;
};

// The server still said to try later, after as much waiting as the settings allow.
class ServerBusy : public NetworkError {
 public:
  using NetworkError::NetworkError;
};

struct HttpResponse {
  int status = 0;
  // Names are in lower case. `x-` headers outlive a redirect; the rest are the last answer's.
  std::map<std::string, std::string> headers;
  int64_t retry_after_seconds = 0;  // 0 if it names no time

  std::string header(const std::string& name) const;
  bool ok() const { return status >= 200 && status < 300; }
};

struct HttpRequest {
  std::string url;
  bool head = false;
  bool follow_redirects = true;
  int64_t first_byte = 0;
  std::optional<int64_t> last_byte;
  int patience_seconds = 0;  // of silence
  int64_t limit_ms = 0;      // for all of it; 0 for none
  // Gets the body of a successful answer, piece by piece; returns whether it wants more.
  std::function<bool(const HttpResponse&, std::string_view)> receive;
};

// Keeps its connections between requests. The token or login goes only to the host that a request
// names.
class HttpClient {
 public:
  explicit HttpClient(const HubSettings& settings);

  // After a status of 429, or of 500 or more, it waits and asks again.
  HttpResponse send(const HttpRequest& request);

 private:
  HttpResponse send_once(const HttpRequest& request);

  const HubSettings& settings_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

// Percent-encodes all but the slashes.
std::string escape_url_path(std::string_view path);

}  // namespace lanner
