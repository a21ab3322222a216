#pragma once

#include <string>

#include "base/status.h"

namespace lockstep {

// How a client or an agent reaches a coordinator. With a token or a certificate
// authority it speaks TLS, so a token never travels in the clear.
struct Endpoint {
  // Either file may be "". Of several tokens the first is used.
  static absl::StatusOr<Endpoint> Load(const std::string& address,
                                       const std::string& ca_file,
                                       const std::string& token_file);

  bool secure() const { return !ca_pem.empty() || !token.empty(); }

  std::string address;  // HOST:PORT
  std::string ca_pem;   // Empty for the system's authorities.
  std::string token;
};

}  // namespace lockstep
