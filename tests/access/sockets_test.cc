// Who is at the other end of a socket: for a server, and for a gang.
#include <netinet/in.h>
#include <poll.h>
#include <sys/fsuid.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <future>
#include <map>

#include "base/network.h"
#include "base/stopwatch.h"
#include "comm/socket_mesh.h"
#include "server/access/socket_owner.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

struct Connection {
  UniqueFd caller;
  UniqueFd accepted;
};

// As root, the caller's socket is made for `user`.
Connection Call(const UniqueFd& listener, const HostPort& address, uid_t user) {
  setfsuid(user);
  Connection connection{ValueOf(address.Connect())};
  setfsuid(geteuid());
  pollfd calls{.fd = listener.get(), .events = POLLIN};
  poll(&calls, 1, /*timeout=*/10'000);
  connection.accepted = UniqueFd(accept(listener.get(), nullptr, nullptr));
  return connection;
}

TEST(PeerOwner, IsTheCallerAndNobodyOnceTheyHaveClosed) {
  const uid_t user = geteuid() == 0 ? 4242 : geteuid();
  // The second caller is as gRPC's are: IPv4 on an IPv6 socket.
  for (const auto& [host, dialled] : {std::pair{"127.0.0.1", "127.0.0.1"},
                                      {"127.0.0.1", "::ffff:127.0.0.1"},
                                      {"::1", "::1"}}) {
    SCOPED_TRACE(dialled);
    if (std::strchr(dialled, ':') != nullptr &&
        !HostPort{.host = "::1"}.Listen().ok())
      GTEST_SKIP() << "This machine has no IPv6.";
    HostPort address{.host = host};
    const UniqueFd listener = ValueOf(address.Listen());
    Connection connection = Call(listener, {dialled, address.port}, user);
    EXPECT_EQ(PeerOwner(connection.accepted.get()), user);
    EXPECT_EQ(PeerOwnerFromProc(connection.accepted.get()), user);
    EXPECT_EQ(PeerOwner(connection.caller.get()), geteuid());
    // The kernel now lists it as root's, and what it sent can still be read.
    connection.caller = {};
    EXPECT_EQ(PeerOwner(connection.accepted.get()), std::nullopt);
    EXPECT_EQ(PeerOwnerFromProc(connection.accepted.get()), std::nullopt);
  }
}

// For two ranks.
class PromisedValues final : public Rendezvous {
 public:
  PromisedValues() {
    for (const char* key : {"socket/0", "socket/1"})
      values_[key] = promises_[key].get_future().share();
  }

  absl::Status Put(const std::string& key, const std::string& value) override {
    promises_.at(key).set_value(value);
    return absl::OkStatus();
  }
  absl::StatusOr<std::string> Get(const std::string& key) override {
    return std::shared_future(values_.at(key)).get();
  }

 private:
  std::map<std::string, std::promise<std::string>> promises_;
  std::map<std::string, std::shared_future<std::string>> values_;
};

TEST(SocketMesh, StrangersNeitherJoinAGangNorHoldItUp) {
  PromisedValues rendezvous;
  auto first = std::async(std::launch::async, [&] {
    return SocketMesh::Connect({.rank = 0, .size = 2}, rendezvous);
  });
  sockaddr_in listed{};
  std::memcpy(&listed, ValueOf(rendezvous.Get("socket/0")).data(),
              sizeof(listed));
  const HostPort address{"127.0.0.1", ntohs(listed.sin_port)};
  const std::string as_rank_one =
      std::string(16, 'a') + std::string("\1\0\0\0", 4);
  std::vector<UniqueFd> strangers;
  for (int i = 0; i < 300; ++i) {
    // Silence, part of a greeting, or a whole one with the wrong ticket.
    const size_t bytes = i < 280 ? i % 19 : as_rank_one.size();
    strangers.push_back(ValueOf(address.Connect()));
    send(strangers.back().get(), as_rank_one.data(), bytes, MSG_NOSIGNAL);
  }

  const Stopwatch waited;
  SocketMesh second =
      ValueOf(SocketMesh::Connect({.rank = 1, .size = 2}, rendezvous));
  SocketMesh mesh = ValueOf(first.get());
  EXPECT_LT(waited.Seconds(), 20);
  std::byte sent{42};
  std::byte received{};
  int sends = 0;
  int receives = 0;
  second.Send(0, {&sent, 1}, sends);
  mesh.Receive(1, {&received, 1}, receives);
  ASSERT_OK(mesh.Await(receives));
  EXPECT_EQ(received, sent);
}

}  // namespace
}  // namespace lockstep
