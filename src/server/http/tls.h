#pragma once

#include <memory>
#include <string>
#include <string_view>

struct ssl_ctx_st;
struct ssl_st;

namespace lanner {

// A server's certificate and private key.
class TlsIdentity {
 public:
  // Both files are PEM, and the first may hold a chain. Throws unless they belong together.
  TlsIdentity(const std::string& certificate_file, const std::string& key_file);

 private:
  friend class TlsSession;
  std::unique_ptr<ssl_ctx_st, void (*)(ssl_ctx_st*)> context_;
};

// The server's side of one connection. It touches no socket, so the handshake is under the same
// deadlines as any other bytes.
class TlsSession {
 public:
  explicit TlsSession(const TlsIdentity& identity);

  // Appends to `plain` all that these bytes complete. False once the client has ended the session,
  // or broken the protocol.
  bool decrypt(std::string_view received, std::string& plain);
  bool encrypt(std::string_view plain);
  void close();
  // What any of those has left to be sent.
  std::string take_output();

 private:
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> session_;
};

}  // namespace lanner
