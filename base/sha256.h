#pragma once

#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace lockstep {

// The SHA-256 of bytes that come in pieces.
class Sha256 {
 public:
  Sha256();

  Sha256& Add(std::string_view bytes);
  // In lower-case hexadecimal. Add nothing after this.
  std::string Finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

// Whether `text` is spelled as Finish spells a digest.
bool IsSha256(std::string_view text);

}  // namespace lockstep
