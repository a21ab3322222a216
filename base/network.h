// Addresses written HOST:PORT, with an IPv6 host in brackets.
#pragma once

#include <string>
#include <vector>

#include "base/file.h"
#include "base/status.h"

namespace lockstep {

struct HostPort {
  static absl::StatusOr<HostPort> Parse(const std::string& address);
  std::string ToString() const;

  // Whether every address that the host resolves to is this machine's loopback.
  bool IsLoopback() const;

  // The address of ours that packets to the host would leave from. None is
  // sent.
  absl::StatusOr<std::string> LocalAddressToward() const;

  // A TCP socket that listens here and does not block. Port 0 becomes the one
  // that it got.
  absl::StatusOr<UniqueFd> Listen();
  // One for each address of the host that this machine has, on one port.
  absl::StatusOr<std::vector<UniqueFd>> ListenOnEach();

  // A TCP connection that does not block, for a host that answers at once.
  // Errors: UNAVAILABLE.
  absl::StatusOr<UniqueFd> Connect() const;

  std::string host;  // Without brackets.
  int port = 0;
};

// TCP_NODELAY.
void SendWithoutDelay(const UniqueFd& connection);

}  // namespace lockstep
