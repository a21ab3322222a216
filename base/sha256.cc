#include "base/sha256.h"

#include <fmt/format.h>
#include <openssl/evp.h>

#include <array>
#include <cstdlib>

namespace lockstep {
namespace {

// Only a lack of memory or a broken OpenSSL fails, and no wrong digest may pass
// for a right one.
void RequireDigestStep(int result) {
  if (result == 1) return;
  fmt::print(stderr, "OpenSSL cannot compute SHA-256.\n");
  std::abort();
}

}  // namespace

Sha256::Sha256() : context_(EVP_MD_CTX_new(), &EVP_MD_CTX_free) {
  RequireDigestStep(EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr));
}

Sha256& Sha256::Add(std::string_view bytes) {
  RequireDigestStep(
      EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()));
  return *this;
}

std::string Sha256::Finish() {
  std::array<unsigned char, 32> digest{};
  RequireDigestStep(EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr));
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

bool IsSha256(std::string_view text) {
  return text.size() == 64 &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace lockstep
