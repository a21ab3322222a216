// A coordinator's folder of credentials:
//   ca.pem                   What clients and agents trust.
//   server.pem, server.key   The coordinator's certificate and private key.
//   *.token                  See TokenFolder.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/access/access.h"

namespace lockstep {

struct Credentials {
  static absl::StatusOr<Credentials> Load(const std::string& folder);

  std::string certificate_pem;
  std::string key_pem;
  std::shared_ptr<Authenticator> tokens;
};

// The certificate is for `hosts`, each a name or an address, and for loopback.
// The authority's own key is thrown away. Nothing is overwritten.
absl::Status CreateCredentials(const std::string& folder,
                               std::vector<std::string> hosts);

}  // namespace lockstep
