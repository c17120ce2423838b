#include "media/image.h"

#include <openssl/evp.h>

#include <memory>
#include <string>

#include "base/error.h"

namespace lanner {

ImageDigest digest_of(const Image& image) {
  const std::string size = str("{}x{}:", image.size.width, image.size.height);
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  ImageDigest digest{};
  if (!hash || !EVP_DigestInit_ex(hash.get(), EVP_sha256(), nullptr) ||
      !EVP_DigestUpdate(hash.get(), size.data(), size.size()) ||
      !EVP_DigestUpdate(hash.get(), image.pixels.data(), image.pixels.size()) ||
      !EVP_DigestFinal_ex(hash.get(), digest.data(), nullptr)) {
    fail("cannot compute an image's SHA-256 digest");
  }
  return digest;
}

}  // namespace lanner
