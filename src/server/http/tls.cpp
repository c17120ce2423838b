#include "server/http/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <new>

#include "base/error.h"
#include "base/option_name.h"
#include "base/os/process.h"

namespace lanner {

TlsIdentity::TlsIdentity(const std::string& certificate_file, const std::string& key_file)
    : context_(SSL_CTX_new(TLS_server_method()), SSL_CTX_free) {
  SSL_CTX* const context = context_.get();
  if (!context) throw std::bad_alloc();
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION);
  SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
  // Or OpenSSL would wait for a passphrase on the terminal.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return 0; });
  const auto require = [](int result, const char* option, const std::string& file,
                          const char* problem) {
    ERR_clear_error();
    if (result == 1) return;
    fail("{} {}", option_setting(option, file), can_read(file) ? problem : "cannot be read");
  };
  require(SSL_CTX_use_PrivateKey_file(context, key_file.c_str(), SSL_FILETYPE_PEM), "tls_key",
          key_file, "is not a private key in PEM, or has a passphrase");
  require(SSL_CTX_use_certificate_chain_file(context, certificate_file.c_str()), "tls_cert",
          certificate_file, "is not a usable certificate in PEM");
  require(SSL_CTX_check_private_key(context), "tls_key", key_file,
          "does not belong to the certificate");
}

TlsSession::TlsSession(const TlsIdentity& identity)
    : session_(SSL_new(identity.context_.get()), SSL_free) {
  if (!session_) throw std::bad_alloc();
  SSL_set_bio(session_.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  if (!SSL_get_rbio(session_.get()) || !SSL_get_wbio(session_.get())) throw std::bad_alloc();
  SSL_set_accept_state(session_.get());
}

bool TlsSession::decrypt(std::string_view received, std::string& plain) {
  ERR_clear_error();
  size_t count = 0;
  if (!BIO_write_ex(SSL_get_rbio(session_.get()), received.data(), received.size(), &count))
    return false;
  char record[SSL3_RT_MAX_PLAIN_LENGTH];
  while (SSL_read_ex(session_.get(), record, sizeof record, &count)) plain.append(record, count);
  return SSL_get_error(session_.get(), 0) == SSL_ERROR_WANT_READ;
}

bool TlsSession::encrypt(std::string_view plain) {
  size_t count = 0;
  return SSL_write_ex(session_.get(), plain.data(), plain.size(), &count) == 1;
}

void TlsSession::close() {
  if (SSL_is_init_finished(session_.get())) SSL_shutdown(session_.get());
}

std::string TlsSession::take_output() {
  BIO* const output = SSL_get_wbio(session_.get());
  std::string bytes(BIO_ctrl_pending(output), '\0');
  size_t count = 0;
  BIO_read_ex(output, bytes.data(), bytes.size(), &count);
  return bytes;
}

}  // namespace lanner
