#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lanner {

class TlsIdentity;

inline constexpr size_t kMaxHeadBytes = 64 << 10;
inline constexpr size_t kMaxBodyBytes = 32 << 20;
inline constexpr int kMaxConnections = 4096;
inline constexpr int kHeadSeconds = 10;     // from a request's first byte to its last header
inline constexpr int kIdleSeconds = 30;     // between requests, or between the bytes of a body
inline constexpr int kStalledSeconds = 60;  // for a client that has stopped reading
// A body times out once it is kIdleSeconds behind this rate.
inline constexpr int kSlowestBodyBytesPerSecond = 4 << 10;

struct ServerRequest {
  std::string method, path;
  std::function<std::string(const char* name)> header;  // empty if absent
  // Throws ApiError. Only so many bytes are read and parsed at once, so this may wait for others.
  std::function<std::string()> read_body;
  std::function<bool()> client_left;  // the only one that a stream may keep
  // Lets those others go on, once the body and its JSON are freed. Returning does so too.
  std::function<void()> release_body = [] {};
  // For a handler that keeps its body through a long wait: only a large one goes on counting.
  std::function<void()> release_small_body = [] {};
};

// Sends bytes at once; false if the client is gone.
using HttpWriter = std::function<bool(std::string_view bytes)>;

struct ServerResponse {
  int status = 200;
  std::string body;
  std::string content_type = "application/json";
  std::vector<std::pair<std::string, std::string>> headers;
  std::function<void(const HttpWriter&)> stream;  // in place of the body
};

// HTTP/1.1, with a thread for each connection.
class HttpServer {
 public:
  using Handler = std::function<ServerResponse(const ServerRequest&)>;

  // Binds, or throws. Port 0 takes a free one. `tls` is null for plain HTTP, and else outlives
  // this.
  HttpServer(const std::string& host, int port, const TlsIdentity* tls = nullptr);
  ~HttpServer();

  std::string url() const;
  bool is_loopback() const;

  // Answers on threads of its own.
  void start(Handler handler);
  // Whether a client has yet to receive all of the answer to a request that began by `time`.
  bool is_answering(std::chrono::steady_clock::time_point time) const;
  // False if some connection is still open a moment later. The process should then exit without
  // destroying this, or anything that the handler uses.
  bool stop();

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace lanner
