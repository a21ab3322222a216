#include "base/network.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <memory>
#include <set>

namespace lockstep {
namespace {

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

AddressList Resolve(const HostPort& address) {
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* list = nullptr;
  if (getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(),
                  &hints, &list) != 0)
    list = nullptr;
  return {list, &freeaddrinfo};
}

std::string NumericHost(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(address, size, host.data(), host.size(), nullptr, 0,
              NI_NUMERICHOST);
  return host.data();
}

bool IsLoopbackNumber(const std::string& host) {
  return host.starts_with("127.") || host == "::1";
}

}  // namespace

absl::StatusOr<HostPort> HostPort::Parse(const std::string& address) {
  const size_t colon = address.rfind(':');
  HostPort parsed{.host = address.substr(0, colon), .port = -1};
  const char* end = address.data() + address.size();
  const bool has_port =
      colon != std::string::npos &&
      std::from_chars(&address[colon + 1], end, parsed.port).ptr == end;
  if (parsed.host.starts_with('[') && parsed.host.ends_with(']'))
    parsed.host = parsed.host.substr(1, parsed.host.size() - 2);
  if (has_port && parsed.port >= 0 && parsed.port < 65536 &&
      !parsed.host.empty() && parsed.host.find('/') == std::string::npos) {
    return parsed;
  }
  return InvalidArgument(
      "The address \"{}\" must be HOST:PORT, such as 127.0.0.1:7420.", address);
}

std::string HostPort::ToString() const {
  return fmt::format(
      "{}:{}", host.find(':') == std::string::npos ? host : "[" + host + "]",
      port);
}

bool HostPort::IsLoopback() const {
  const AddressList list = Resolve(*this);
  for (const addrinfo* entry = list.get(); entry != nullptr;
       entry = entry->ai_next) {
    if (!IsLoopbackNumber(NumericHost(entry->ai_addr, entry->ai_addrlen)))
      return false;
  }
  return list != nullptr;
}

absl::StatusOr<std::string> HostPort::LocalAddressToward() const {
  if (IsLoopback()) return "127.0.0.1";
  const AddressList list = Resolve(*this);
  for (const addrinfo* entry = list.get(); entry != nullptr;
       entry = entry->ai_next) {
    const UniqueFd probe(
        socket(entry->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    sockaddr_storage storage{};
    auto* local = reinterpret_cast<sockaddr*>(&storage);
    socklen_t size = sizeof(storage);
    if (connect(probe.get(), entry->ai_addr, entry->ai_addrlen) == 0 &&
        getsockname(probe.get(), local, &size) == 0) {
      return NumericHost(local, size);
    }
  }
  return FailedPrecondition(
      "There is no route to {}. Check the name, or give --advertise-address.",
      host);
}

absl::StatusOr<UniqueFd> HostPort::Listen() {
  const AddressList list = Resolve(*this);
  const char* reason = "the name is unknown";
  for (const addrinfo* entry = list.get(); entry != nullptr;
       entry = entry->ai_next) {
    UniqueFd listener(socket(entry->ai_family,
                             SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    // So that a restart need not wait for the old connections to fade.
    const int on = 1;
    setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    sockaddr_in6 bound{};  // The port lies where it does in a sockaddr_in.
    socklen_t size = sizeof(bound);
    if (bind(listener.get(), entry->ai_addr, entry->ai_addrlen) == 0 &&
        listen(listener.get(), SOMAXCONN) == 0 &&
        getsockname(listener.get(), reinterpret_cast<sockaddr*>(&bound),
                    &size) == 0) {
      port = ntohs(bound.sin6_port);
      return listener;
    }
    reason = std::strerror(errno);
  }
  return FailedPrecondition("Cannot listen on {}: {}. Choose another address.",
                            ToString(), reason);
}

absl::StatusOr<std::vector<UniqueFd>> HostPort::ListenOnEach() {
  std::set<std::string> hosts;
  const AddressList list = Resolve(*this);
  for (const addrinfo* entry = list.get(); entry != nullptr;
       entry = entry->ai_next) {
    // "localhost" may resolve to ::1 even where IPv6 is off.
    const std::string number = NumericHost(entry->ai_addr, entry->ai_addrlen);
    if (HostPort{.host = number}.Listen().ok()) hosts.insert(number);
  }
  if (hosts.empty()) hosts.insert(host);  // For its error.
  std::vector<UniqueFd> listeners;
  for (const std::string& number : hosts) {
    HostPort one{number, port};
    ASSIGN_OR_RETURN(listeners.emplace_back(), one.Listen());
    port = one.port;
  }
  return listeners;
}

absl::StatusOr<UniqueFd> HostPort::Connect() const {
  const AddressList list = Resolve(*this);
  const char* reason = "the name is unknown";
  for (const addrinfo* entry = list.get(); entry != nullptr;
       entry = entry->ai_next) {
    UniqueFd connection(
        socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    // A server whose backlog is full would keep us for minutes.
    const timeval patience{.tv_sec = 5};
    setsockopt(connection.get(), SOL_SOCKET, SO_SNDTIMEO, &patience,
               sizeof(patience));
    if (connect(connection.get(), entry->ai_addr, entry->ai_addrlen) == 0 &&
        fcntl(connection.get(), F_SETFL, O_NONBLOCK) == 0) {
      SendWithoutDelay(connection);
      return connection;
    }
    reason = std::strerror(errno);
  }
  return absl::UnavailableError(reason);
}

void SendWithoutDelay(const UniqueFd& connection) {
  const int on = 1;
  setsockopt(connection.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

}  // namespace lockstep
