#include "server/access/socket_owner.h"

#include <fmt/format.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/file.h"

namespace lockstep {
namespace {

// In network byte order. An IPv4 address is only the first word.
struct SocketEnd {
  bool is_ipv4 = true;
  std::array<uint32_t, 4> address{};
  uint16_t port = 0;
};

struct SocketEnds {
  SocketEnd ours;
  SocketEnd theirs;
};

struct SocketEntry {
  std::optional<uid_t> Owner() const {
    return inode != 0 ? std::optional(uid) : std::nullopt;
  }

  uid_t uid = 0;
  uint64_t inode = 0;
};

SocketEnd EndAt(const sockaddr_in6& address) {
  SocketEnd end{.port = address.sin6_port};
  if (address.sin6_family == AF_INET) {
    sockaddr_in ipv4{};
    std::memcpy(&ipv4, &address, sizeof(ipv4));
    end.address[0] = ipv4.sin_addr.s_addr;
  } else if (IN6_IS_ADDR_V4MAPPED(&address.sin6_addr)) {
    end.address[0] = address.sin6_addr.s6_addr32[3];
  } else {
    end.is_ipv4 = false;
    std::ranges::copy(address.sin6_addr.s6_addr32, end.address.begin());
  }
  return end;
}

std::optional<SocketEnds> EndsOf(int socket) {
  sockaddr_in6 ours{};
  sockaddr_in6 theirs{};
  socklen_t size = sizeof(ours);
  if (getsockname(socket, reinterpret_cast<sockaddr*>(&ours), &size) != 0 ||
      getpeername(socket, reinterpret_cast<sockaddr*>(&theirs), &size) != 0)
    return std::nullopt;
  return SocketEnds{EndAt(ours), EndAt(theirs)};
}

std::optional<SocketEntry> AskSockDiag(const SocketEnds& ends) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 query;
  } request{};
  request.header = {.nlmsg_len = sizeof(request),
                    .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                    .nlmsg_flags = NLM_F_REQUEST};
  request.query.sdiag_family = ends.theirs.is_ipv4 ? AF_INET : AF_INET6;
  request.query.sdiag_protocol = IPPROTO_TCP;
  inet_diag_sockid& id = request.query.id;
  id.idiag_sport = ends.theirs.port;
  id.idiag_dport = ends.ours.port;
  std::ranges::copy(ends.theirs.address, id.idiag_src);
  std::ranges::copy(ends.ours.address, id.idiag_dst);
  std::ranges::fill(id.idiag_cookie, INET_DIAG_NOCOOKIE);

  // The kernel has answered by the time that `send` returns.
  struct {
    nlmsghdr header;
    inet_diag_msg found;
  } reply{};
  const UniqueFd kernel(
      socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (!kernel.valid() || send(kernel.get(), &request, sizeof(request), 0) < 0 ||
      recv(kernel.get(), &reply, sizeof(reply), MSG_DONTWAIT) !=
          sizeof(reply) ||
      reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY)
    return std::nullopt;
  // If the connection is gone, the answer may be a listener on its port.
  if (reply.found.id.idiag_dport != ends.ours.port) return SocketEntry();
  return SocketEntry{reply.found.idiag_uid, reply.found.idiag_inode};
}

// As /proc/net/tcp spells it, or /proc/net/tcp6.
std::string SpellEnd(SocketEnd end, bool as_ipv6) {
  if (!as_ipv6)
    return fmt::format("{:08X}:{:04X}", end.address[0], ntohs(end.port));
  if (end.is_ipv4) end.address = {0, 0, htonl(0xFFFF), end.address[0]};
  return fmt::format("{:08X}:{:04X}", fmt::join(end.address, ""),
                     ntohs(end.port));
}

std::optional<SocketEntry> SearchProc(const SocketEnds& ends) {
  constexpr size_t kUidColumn = 7;
  constexpr size_t kInodeColumn = 9;
  for (const bool ipv6 : {false, true}) {
    if (!ipv6 && !ends.theirs.is_ipv4) continue;
    const std::string wanted = fmt::format(
        ": {} {} ", SpellEnd(ends.theirs, ipv6), SpellEnd(ends.ours, ipv6));
    std::ifstream table(ipv6 ? "/proc/net/tcp6" : "/proc/net/tcp");
    for (std::string line; std::getline(table, line);) {
      if (line.find(wanted) == std::string::npos) continue;
      const std::vector<std::string> columns =
          absl::StrSplit(line, ' ', absl::SkipEmpty());
      SocketEntry entry;
      if (columns.size() > kInodeColumn &&
          absl::SimpleAtoi(columns[kUidColumn], &entry.uid) &&
          absl::SimpleAtoi(columns[kInodeColumn], &entry.inode))
        return entry;
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<uid_t> PeerOwner(int socket) {
  const std::optional<SocketEnds> ends = EndsOf(socket);
  if (!ends) return std::nullopt;
  const std::optional<SocketEntry> entry = AskSockDiag(*ends);
  return entry ? entry->Owner() : PeerOwnerFromProc(socket);
}

std::optional<uid_t> PeerOwnerFromProc(int socket) {
  const std::optional<SocketEnds> ends = EndsOf(socket);
  if (!ends) return std::nullopt;
  return SearchProc(*ends).value_or(SocketEntry()).Owner();
}

}  // namespace lockstep
