#include "proto/endpoint.h"

#include "base/network.h"
#include "base/secrets.h"
#include "base/text_decoder.h"

namespace lockstep {

absl::StatusOr<Endpoint> Endpoint::Load(const std::string& address,
                                        const std::string& ca_file,
                                        const std::string& token_file) {
  RETURN_IF_ERROR(HostPort::Parse(address).status());
  Endpoint endpoint{.address = address};
  if (!ca_file.empty()) {
    ASSIGN_OR_RETURN(endpoint.ca_pem,
                     ReadTextFile(ca_file, 4 << 20, Pipes::kAllowed));
    if (endpoint.ca_pem.find("-----BEGIN CERTIFICATE-----") ==
        std::string::npos) {
      return InvalidArgument(
          "{} holds no PEM certificate. Name the ca.pem that `lockstep "
          "credentials` made.",
          ca_file);
    }
  }
  if (!token_file.empty()) {
    ASSIGN_OR_RETURN(const auto tokens, ReadTokens(token_file));
    endpoint.token = tokens.front();
  }
  return endpoint;
}

}  // namespace lockstep
