#include "server/http/http.h"

#include <climits>
#include <future>

#include "base/error.h"
#include "base/log.h"
#include "base/option_name.h"
#include "base/os/process.h"
#include "base/progress.h"
#include "server/api_error.h"
#include "server/http/client_stream.h"
#include "server/http/quota.h"

namespace lanner {
namespace {

constexpr size_t kMaxRoutedPathBytes = 256;  // httplib matches paths with a recursive std::regex
constexpr std::chrono::seconds kStopPatience{3};
constexpr int kSpareFiles = 128;  // for all but connections

// The sums of the bodies in memory, each of which one more body may pass. Parsed and tokenized, a
// body takes up to 50 times its size. Small ones have their own quota, so as not to wait for large.
constexpr size_t kSmallBodyBytes = 64 << 10;
struct BodyQuotas {
  Quota reading{128 << 20}, parsing_large{4 << 20}, parsing_small{2 << 20};
};

// httplib tells a handler nothing of its connection.
thread_local ClientStream* this_threads_client = nullptr;

class ConnectionStarter final : public httplib::TaskQueue {
 public:
  explicit ConnectionStarter(Connections& connections) : connections_(connections) {}

  bool enqueue(std::function<void()> serve) override {
    if (connections_.start(serve)) return true;
    log_warning("a connection was refused: all are busy, and there is no room for another");
    return false;
  }
  void shutdown() override { connections_.wait_until_none(); }

 private:
  Connections& connections_;
};

int connection_limit() {
  const int files = allow_open_files(2 * kMaxConnections);
  return std::min(kMaxConnections, std::max(files - kSpareFiles, files / 2));
}

// Windows' C library has no words for these.
std::string_view why_not_bound(std::error_code error) {
  if (error == std::errc::address_in_use) return "Address already in use";
  if (error == std::errc::address_not_available) return "Cannot assign requested address";
  return error == std::errc::permission_denied ? "Permission denied" : "no such address";
}

bool has_body(const httplib::Request& request) {
  return request.get_header_value_u64("Content-Length") > 0 ||
         request.has_header("Transfer-Encoding");
}

// One request's body, and its shares of the quotas.
class BodyReader {
 public:
  BodyReader(BodyQuotas& quotas, ClientStream& client, const httplib::Request& request)
      : client_(client),
        request_(request),
        reading_(quotas.reading),
        parsing_large_(quotas.parsing_large),
        parsing_small_(quotas.parsing_small) {}

  // The body is JSON whatever its Content-Type says: curl calls it a form unless told otherwise.
  std::string read(const httplib::ContentReader& reader) {
    if (request_.is_multipart_form_data()) throw ApiError(415, "the body must be JSON, not a form");
    if (const std::string encoding = request_.get_header_value("Content-Encoding");
        !encoding.empty() && encoding != "identity") {
      throw ApiError(415, "the body must not be compressed");
    }
    // A refused body is read to its end, since few clients listen while they are still sending.
    const size_t declared = request_.get_header_value_u64("Content-Length");
    std::string body;
    size_t received = 0;
    bool has_room = true;
    const bool whole = reader([&](const char* bytes, size_t count) {
      received += count;
      has_room = has_room && std::max(received, declared) <= kMaxBodyBytes &&
                 (received <= kSmallBodyBytes || grow(reading_, count));
      if (has_room) {
        body.append(bytes, count);
      } else {
        std::string().swap(body);
        reading_.release();
      }
      return true;
    });
    if (std::max(received, declared) > kMaxBodyBytes) {
      throw ApiError(413,
                     str("the body is larger than the limit of {}", format_bytes(kMaxBodyBytes)));
    }
    if (client_.timed_out()) throw ApiError(408, "the body came too slowly");
    if (!whole) throw ApiError(400, "the body ended early");
    if (!has_room ||
        !grow(received <= kSmallBodyBytes ? parsing_small_ : parsing_large_, received)) {
      throw ApiError(503, "the server is busy with other requests' bodies; try again");
    }
    return body;
  }

  void release() {
    for (Quota::Share* share : {&reading_, &parsing_large_, &parsing_small_}) share->release();
  }

  void release_if_small() { parsing_small_.release(); }

 private:
  bool grow(Quota::Share& share, size_t bytes) {
    const auto deadline = Connections::Clock::now() + std::chrono::seconds(kStalledSeconds);
    const bool grown = share.grow(bytes, [&] {
      client_.entry.receiving = true;
      return Connections::Clock::now() < deadline && !client_.entry.hung_up &&
             client_.is_peer_alive();
    });
    client_.entry.receiving = false;
    return grown;
  }

  ClientStream& client_;
  const httplib::Request& request_;
  Quota::Share reading_, parsing_large_, parsing_small_;
};

// For a request that httplib refused before any handler saw it.
ApiError bad_head(int status, const ClientStream& client) {
  if (client.timed_out()) return {408, str("the headers took over {} s to come", kHeadSeconds)};
  if (client.head_is_too_large()) {
    return {431, str("the headers are larger than the limit of {}", format_bytes(kMaxHeadBytes))};
  }
  return {status, httplib::status_message(status)};
}

void copy_response(ServerResponse from, httplib::Response& to) {
  to.status = from.status;
  for (const auto& [name, value] : from.headers) to.set_header(name, value);
  if (!from.stream) return to.set_content(std::move(from.body), from.content_type);
  to.set_chunked_content_provider(
      from.content_type, [stream = std::move(from.stream)](size_t, httplib::DataSink& sink) {
        stream([&](std::string_view bytes) { return sink.write(bytes.data(), bytes.size()); });
        sink.done();
        return true;
      });
}

}  // namespace

class HttpServer::Listener final : public httplib::Server {
 public:
  Listener(const std::string& host, int wanted_port, const TlsIdentity* identity) : tls(identity) {
    new_task_queue = [this] { return new ConnectionStarter(connections); };
    set_socket_options(allow_quick_rebinding);
    set_tcp_nodelay(true);
    set_keep_alive_max_count(INT_MAX);
    set_keep_alive_timeout(kIdleSeconds);
    set_read_timeout(kIdleSeconds);
    set_write_timeout(kStalledSeconds);
    set_payload_max_length(8 * kMaxBodyBytes);

    take_socket_error();
    if (!bind_to_port(host, wanted_port)) {
      const std::string_view reason = why_not_bound(take_socket_error());
      fail("cannot listen on {} port {}: {}; choose another {} or {}", host, wanted_port, reason,
           option_name("host"), option_name("port"));
    }
    httplib::detail::get_local_ip_and_port(svr_sock_, address, port);
  }

  ~Listener() override {
    stop();
    connections.stop();
    if (accepting.valid()) accepting.wait();
    if (svr_sock_ != INVALID_SOCKET) httplib::detail::close_socket(svr_sock_);
  }

  // One handler sees every request, before its body is read.
  void route_to(HttpServer::Handler handler) {
    handler_ = std::move(handler);
    set_pre_routing_handler([this](const httplib::Request& request, httplib::Response& response) {
      if (request.method == "POST" && has_body(request) &&
          request.path.size() <= kMaxRoutedPathBytes) {
        return HandlerResponse::Unhandled;
      }
      answer(request, nullptr, response);
      return HandlerResponse::Handled;
    });
    Post("[^]*",
         [this](const httplib::Request& request, httplib::Response& response,
                const httplib::ContentReader& reader) { answer(request, &reader, response); });
    set_error_handler([](const httplib::Request& request, httplib::Response& response) {
      if (!response.body.empty()) return HandlerResponse::Unhandled;
      const ApiError error = bad_head(response.status, *this_threads_client);
      response.status = error.status;
      response.headers.erase("Content-Type");
      response.set_content(error.body(error_shape_of(request.path)), "application/json");
      return HandlerResponse::Handled;
    });
  }

  const TlsIdentity* const tls;
  std::string address;
  int port = 0;
  Connections connections{connection_limit()};
  std::future<void> accepting;

 private:
  bool process_and_close_socket(socket_t socket) override {
    try {
      ClientStream client(connections, socket, tls);
      this_threads_client = &client;
      for (bool open = true; open && client.await_request();) {
        bool closing = false;
        const auto end_head = [&](httplib::Request& request) {
          client.end_head();
          // Or httplib would take all that follows a DELETE, to the connection's end, for its body.
          if (request.method == "DELETE" && !has_body(request))
            request.set_header("Content-Length", "0");
        };
        const bool answered =
            process_request(client, "", 0, address, port, false, closing, end_head);
        // After a bad head, there is no telling where the next request begins.
        open = answered && !closing && client.has_head();
        if (!open) client.finish();
        if (answered) client.await_delivery();
      }
    } catch (const std::exception& error) {  // such as no memory for a copy of the answer
      log_error(error.what());
    }
    this_threads_client = nullptr;
    httplib::detail::close_socket(socket);
    return true;
  }

  // `reader` is null if there is no body.
  void answer(const httplib::Request& request, const httplib::ContentReader* reader,
              httplib::Response& response) {
    ClientStream& client = *this_threads_client;
    BodyReader body(quotas_, client, request);
    // A TLS client's last record would pass for the start of another request.
    const auto client_left = [is_closed = request.is_connection_closed, socket = client.socket(),
                              this] {
      return is_closed() || (tls && has_finished_sending(socket));
    };
    copy_response(handler_({.method = request.method,
                            .path = request.path,
                            .header = [&](const char* name) { return client.header(name); },
                            .read_body = [&] { return reader ? body.read(*reader) : ""; },
                            .client_left = client_left,
                            .release_body = [&] { body.release(); },
                            .release_small_body = [&] { body.release_if_small(); }}),
                  response);
  }

  HttpServer::Handler handler_;
  BodyQuotas quotas_;
};

HttpServer::HttpServer(const std::string& host, int port, const TlsIdentity* tls)
    : listener_(std::make_unique<Listener>(host, port, tls)) {}
HttpServer::~HttpServer() = default;

std::string HttpServer::url() const {
  const std::string& address = listener_->address;
  const bool ipv6 = address.find(':') != std::string::npos;
  return str("{}://{}:{}", listener_->tls ? "https" : "http", ipv6 ? '[' + address + ']' : address,
             listener_->port);
}

bool HttpServer::is_loopback() const {
  const std::string& address = listener_->address;
  return address.starts_with("127.") || address == "::1" || address.starts_with("::ffff:127.");
}

void HttpServer::start(Handler handler) {
  listener_->route_to(std::move(handler));
  listener_->accepting = std::async(std::launch::async, [this] { listener_->listen_after_bind(); });
  listener_->wait_until_ready();
}

bool HttpServer::is_answering(std::chrono::steady_clock::time_point time) const {
  return listener_->connections.is_answering(time);
}

bool HttpServer::stop() {
  listener_->stop();
  listener_->connections.stop();
  return listener_->accepting.wait_for(kStopPatience) == std::future_status::ready;
}

}  // namespace lanner
