#include "engine/stored/digest.h"

#include <openssl/evp.h>

#include <memory>

#include "base/error.h"

namespace lanner {

Digest digest_of(std::initializer_list<std::span<const std::byte>> parts) {
  // Looking the algorithm up takes longer than hashing a page's tokens.
  static const EVP_MD* const sha256 = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(),
                                                                   EVP_MD_CTX_free);
  bool is_sound = context && sha256 && EVP_DigestInit_ex(context.get(), sha256, nullptr);
  for (const std::span<const std::byte> part : parts) {
    is_sound = is_sound && EVP_DigestUpdate(context.get(), part.data(), part.size());
  }
  Digest digest{};
  if (!is_sound || !EVP_DigestFinal_ex(context.get(), digest.data(), nullptr)) {
    fail("cannot compute a SHA-256 digest");
  }
  return digest;
}

}  // namespace lanner
