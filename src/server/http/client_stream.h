#pragma once

// For http.cpp alone, which keeps cpp-httplib and its macros from the rest of the server.

// A burst of clients must not overflow the backlog.
#define CPPHTTPLIB_LISTEN_BACKLOG 4096
#include <httplib.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "base/ascii.h"
#include "server/http/connections.h"
#include "server/http/http.h"
#include "server/http/tls.h"

namespace lanner {

// One connection's bytes. cpp-httplib limits only the pause between two reads, which a client that
// sends a byte now and then never reaches; this limits the waiting for a whole head or body.
class ClientStream final : public httplib::Stream {
 public:
  ClientStream(Connections& all, socket_t socket, const TlsIdentity* tls)
      : entry(all, socket), socket_(socket, kIdleSeconds, 0, kStalledSeconds, 0) {
    if (tls) tls_.emplace(*tls);
  }

  // False if the connection should close instead.
  bool await_request() {
    head_ = {};
    has_head_ = false;
    patience_ = std::chrono::seconds(kIdleSeconds);
    if (!entry.become_idle() || !await_bytes()) return false;
    entry.begin_request();
    patience_ = std::chrono::seconds(kHeadSeconds);
    return true;
  }

  void end_head() {
    has_head_ = true;
    entry.receiving = false;
    patience_ = std::chrono::seconds(kIdleSeconds);
  }

  // The client reads the end of the stream, after what was written.
  void finish() {
    if (tls_) {
      tls_->close();
      send_records();
    }
    finish_sending(socket());
  }

  // A write only hands bytes to the kernel, and they are lost if a container ends with them there.
  // Anything from the client, such as its next request, also ends the wait.
  void await_delivery() const {
    constexpr std::chrono::milliseconds kCheckInterval{50};
    const auto deadline = Connections::Clock::now() + std::chrono::seconds(kStalledSeconds);
    while (undelivered_bytes(socket()) > 0 && Connections::Clock::now() < deadline) {
      if (becomes_readable(kCheckInterval)) return;
    }
  }

  // From the head as it was sent: cpp-httplib's own copy has every "%41" turned into "A".
  std::string header(std::string_view name) const {
    const std::string start = "\r\n" + lower_case(name) + ':';
    const size_t found = lower_case(head_).find(start);
    if (found == std::string::npos) return "";
    const size_t value = found + start.size();
    return std::string(without_outer_spaces(
        std::string_view(head_).substr(value, head_.find_first_of("\r\n", value) - value)));
  }

  bool has_head() const { return has_head_; }
  bool timed_out() const { return timed_out_; }
  bool head_is_too_large() const { return head_.size() > kMaxHeadBytes; }

  ssize_t read(char* out, size_t size) override {
    if (head_is_too_large() || !await_bytes()) return -1;
    const ssize_t count = tls_ ? take_decrypted(out, size) : socket_.read(out, size);
    if (count <= 0) return count;
    if (has_head_) {
      const std::chrono::microseconds earned(count * 1'000'000 / kSlowestBodyBytesPerSecond);
      patience_ = std::min<Duration>(patience_ + earned, std::chrono::seconds(kIdleSeconds));
    } else {
      head_.append(out, count);
    }
    return count;
  }

  ssize_t write(const char* bytes, size_t size) override {
    if (!tls_ || size == 0) return socket_.write(bytes, size);
    size = std::min(size, kTlsPieceBytes);
    return tls_->encrypt({bytes, size}) && send_records() ? static_cast<ssize_t>(size) : -1;
  }

  bool is_readable() const override { return !unread_.empty() || socket_.is_readable(); }
  bool wait_readable() const override { return becomes_readable(patience_); }
  bool wait_writable() const override { return socket_.wait_writable(); }
  bool is_peer_alive() const override { return socket_.is_peer_alive(); }
  socket_t socket() const override { return socket_.socket(); }
  time_t duration() const override { return socket_.duration(); }
  void get_remote_ip_and_port(std::string& ip, int& port) const override {
    socket_.get_remote_ip_and_port(ip, port);
  }
  void get_local_ip_and_port(std::string& ip, int& port) const override {
    socket_.get_local_ip_and_port(ip, port);
  }

  Connections::Entry entry;

 private:
  using Duration = Connections::Clock::duration;
  static constexpr size_t kTlsPieceBytes = 16 << 10;

  bool becomes_readable(Duration time) const {
    const auto microseconds = std::chrono::ceil<std::chrono::microseconds>(time).count();
    return is_readable() ||
           httplib::detail::select_read(socket(), 0, std::max<int64_t>(microseconds, 0)) > 0;
  }

  // With TLS, the bytes that come may be only a handshake, or part of a record.
  bool await_bytes() {
    if (!tls_) return await_socket();
    while (unread_.empty()) {
      char received[kTlsPieceBytes];
      if (has_tls_ended_ || !await_socket()) return false;
      const ssize_t count = socket_.read(received, sizeof received);
      if (count <= 0) return false;
      decrypted_.clear();
      has_tls_ended_ = !tls_->decrypt({received, static_cast<size_t>(count)}, decrypted_);
      unread_ = decrypted_;
      if (!send_records()) return false;
    }
    return true;
  }

  ssize_t take_decrypted(char* out, size_t size) {
    const size_t count = unread_.copy(out, size);
    unread_.remove_prefix(count);
    return static_cast<ssize_t>(count);
  }

  bool send_records() {
    const std::string records = tls_->take_output();
    return httplib::detail::write_data(socket_, records.data(), records.size());
  }

  bool await_socket() {
    if (is_readable()) return true;
    const auto began = Connections::Clock::now();
    const bool was_receiving = entry.receiving.exchange(true);
    timed_out_ = timed_out_ || !wait_readable();
    entry.receiving = was_receiving;
    patience_ -= Connections::Clock::now() - began;
    return !timed_out_ && !entry.hung_up;
  }

  httplib::detail::SocketStream socket_;
  std::optional<TlsSession> tls_;
  std::string decrypted_;
  std::string_view unread_;  // the end of decrypted_
  bool has_tls_ended_ = false;
  std::string head_;
  bool has_head_ = false, timed_out_ = false;
  Duration patience_{};  // how much longer the client may keep this thread waiting
};

}  // namespace lanner
