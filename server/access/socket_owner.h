// Which Unix user is at the other end of a TCP connection within this machine.
// TCP has no SO_PEERCRED, so these look the other socket up in the kernel's
// table, as `ss -e` does.
#pragma once

#include <sys/types.h>

#include <optional>

namespace lockstep {

// Gives nullopt unless a process holds the other socket: the kernel shows one
// that is closed, or not yet accepted, as root's.
std::optional<uid_t> PeerOwner(int socket);

// The same from /proc/net, which is slow where there are many sockets.
// PeerOwner falls back to it on a kernel without sock_diag.
std::optional<uid_t> PeerOwnerFromProc(int socket);

}  // namespace lockstep
