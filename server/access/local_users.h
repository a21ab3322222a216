#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "base/network.h"

namespace lockstep {

// The Unix users who are trusted over loopback, where there are no tokens: this
// process's own, root, and the members of some groups. Membership is looked up
// each time, so a change needs no restart.
// Threading: any thread may call any method.
class LocalUsers {
 public:
  LocalUsers() = default;
  explicit LocalUsers(std::vector<std::string> groups)
      : groups_(std::move(groups)) {}

  // Fails if the kernel does not say who owns a connection.
  static absl::Status CheckSupported();

  // Whether one of them made this accepted connection.
  bool IncludesPeerOf(int socket) const;

  // A connection to a loopback server that one of them runs.
  // Errors: PERMISSION_DENIED if another user does, or else UNAVAILABLE.
  absl::StatusOr<UniqueFd> ConnectTo(const HostPort& server) const;

  // What a server tells everyone else.
  std::string Refusal() const;

  std::vector<std::string> UnknownGroups() const;

 private:
  bool Includes(uid_t user) const;

  std::vector<std::string> groups_;
};

}  // namespace lockstep
