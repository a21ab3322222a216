#include "comm/socket_mesh.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cstring>

#include "base/network.h"
#include "base/secrets.h"

namespace lockstep {
namespace {

// What a rank publishes. The ticket tells its peers from stray connections.
struct Listing {
  sockaddr_storage address;
  socklen_t address_size;
  std::array<char, 16> ticket;
};

// What a caller sends first.
struct Greeting {
  std::array<char, 16> ticket;
  int32_t rank;
};

absl::Status LostContact(std::string_view why) {
  return Error(absl::StatusCode::kUnavailable,
               "Lost contact with another worker: {}.", why);
}

absl::Status LostRank(int rank, std::string_view why) {
  return LostContact(fmt::format("rank {}: {}", rank, why));
}

std::string ListingKey(int rank) { return fmt::format("socket/{}", rank); }

// False if nothing was ready in time.
bool AwaitReady(std::span<pollfd> sockets, std::chrono::milliseconds timeout) {
  return TEMP_FAILURE_RETRY(poll(sockets.data(), sockets.size(),
                                 static_cast<int>(timeout.count()))) > 0;
}

absl::StatusOr<UniqueFd> Dial(int peer, int rank, Rendezvous& rendezvous) {
  const absl::StatusOr<std::string> value = rendezvous.Get(ListingKey(peer));
  if (!value.ok()) return LostRank(peer, MessageOf(value.status()));
  Listing listing{};
  if (value->size() != sizeof(listing))
    return LostRank(peer, "its address is damaged");
  std::memcpy(&listing, value->data(), sizeof(listing));
  UniqueFd connection(
      socket(listing.address.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const Greeting greeting{listing.ticket, rank};
  if (connect(connection.get(), reinterpret_cast<sockaddr*>(&listing.address),
              listing.address_size) != 0 ||
      send(connection.get(), &greeting, sizeof(greeting), MSG_NOSIGNAL) < 0)
    return LostRank(peer, std::strerror(errno));
  return connection;
}

// Takes calls, and lets in those that bring the ticket. It reads all greetings
// at once, so a stranger who says nothing holds nobody up.
class Reception {
 public:
  struct Call {
    UniqueFd socket;
    Greeting greeting{};
    size_t received = 0;
  };

  Reception(const UniqueFd& listener, const Listing& own)
      : listener_(listener.get()), ticket_(own.ticket) {}

  absl::StatusOr<Call> AwaitPeer(std::chrono::milliseconds timeout) {
    using Clock = std::chrono::steady_clock;
    const Clock::time_point deadline = Clock::now() + timeout;
    while (true) {
      for (auto call = calls_.begin(); call != calls_.end();) {
        const bool is_open = ReadMore(*call);
        if (is_open && call->received < sizeof(Greeting)) {
          ++call;
          continue;
        }
        Call done = std::move(*call);
        call = calls_.erase(call);
        if (is_open && done.greeting.ticket == ticket_) return done;
      }
      const auto left =
          std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
      if (left.count() <= 0)
        return absl::UnavailableError("it never connected");
      RETURN_IF_ERROR(AwaitMessage(left));
    }
  }

 private:
  // A peer greets as it connects, so the oldest of so many is a stranger.
  static constexpr size_t kMaxSilentCalls = 256;

  // False if the caller has gone.
  static bool ReadMore(Call& call) {
    const ssize_t size =
        recv(call.socket.get(),
             reinterpret_cast<char*>(&call.greeting) + call.received,
             sizeof(Greeting) - call.received, MSG_DONTWAIT);
    if (size > 0) call.received += size;
    return size > 0 || (size < 0 && errno == EAGAIN);
  }

  absl::Status AwaitMessage(std::chrono::milliseconds timeout) {
    std::vector<pollfd> sockets = {{.fd = listener_, .events = POLLIN}};
    for (const Call& call : calls_)
      sockets.push_back({.fd = call.socket.get(), .events = POLLIN});
    if (!AwaitReady(sockets, timeout)) return absl::OkStatus();
    UniqueFd socket(accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC));
    if (socket.valid()) {
      if (calls_.size() == kMaxSilentCalls) calls_.pop_front();
      calls_.push_back({std::move(socket)});
    } else if (errno == EMFILE || errno == ENFILE) {
      return absl::UnavailableError(std::strerror(errno));
    }
    return absl::OkStatus();
  }

  int listener_;
  std::array<char, 16> ticket_;
  std::deque<Call> calls_;  // The oldest first.
};

}  // namespace

// Each rank dials those below it. Their backlogs hold the calls meanwhile.
absl::StatusOr<SocketMesh> SocketMesh::Connect(const GangOptions& options,
                                               Rendezvous& rendezvous) {
  const auto listener = HostPort{.host = options.address}.Listen();
  Listing own{.address_size = sizeof(own.address)};
  if (!listener.ok() ||
      getsockname(listener->get(), reinterpret_cast<sockaddr*>(&own.address),
                  &own.address_size) != 0) {
    return FailedPrecondition(
        "Cannot listen for other workers on {}. Give the agent an "
        "--advertise-address of its own machine.",
        options.address);
  }
  RandomHex(8).copy(own.ticket.data(), own.ticket.size());
  if (const absl::Status put =
          rendezvous.Put(ListingKey(options.rank),
                         {reinterpret_cast<const char*>(&own), sizeof(own)});
      !put.ok())
    return LostContact(MessageOf(put));

  SocketMesh mesh(options);
  for (int peer = 0; peer < options.rank; ++peer) {
    ASSIGN_OR_RETURN(mesh.peers_[peer].socket,
                     Dial(peer, options.rank, rendezvous));
  }
  Reception reception(*listener, own);
  for (int peer = options.rank + 1; peer < options.size; ++peer) {
    // A wait at the rendezvous, unlike one for a call, ends if the job stops.
    if (const auto listed = rendezvous.Get(ListingKey(peer)); !listed.ok())
      return LostRank(peer, MessageOf(listed.status()));
    while (!mesh.peers_[peer].socket.valid()) {
      absl::StatusOr<Reception::Call> call =
          reception.AwaitPeer(options.timeout);
      if (!call.ok()) return LostRank(peer, MessageOf(call.status()));
      const int caller = call->greeting.rank;
      if (caller > options.rank && caller < options.size)
        mesh.peers_[caller].socket = std::move(call->socket);
    }
  }
  for (const Peer& peer : mesh.peers_) {
    if (peer.socket.valid()) SendWithoutDelay(peer.socket);
  }
  return mesh;
}

void SocketMesh::Send(int peer, std::span<std::byte> bytes, int& done) {
  peers_[peer].sends.push_back({bytes, &done});
  Advance(peer, /*sending=*/true);
}

void SocketMesh::Receive(int peer, std::span<std::byte> bytes, int& done) {
  peers_[peer].receives.push_back({bytes, &done});
  // An empty one has no bytes to wake a poll.
  if (bytes.empty()) Advance(peer, /*sending=*/false);
}

absl::Status SocketMesh::Await(int& done) {
  std::vector<pollfd> busy;
  std::vector<int> ranks;
  while (status_.ok() && done == 0) {
    busy.clear();
    ranks.clear();
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      const Peer& peer = peers_[rank];
      const int events = (peer.sends.empty() ? 0 : POLLOUT) |
                         (peer.receives.empty() ? 0 : POLLIN);
      if (events == 0) continue;
      busy.push_back({peer.socket.get(), static_cast<int16_t>(events)});
      ranks.push_back(rank);
    }
    if (!AwaitReady(busy, timeout_))
      status_ = LostContact("nothing came in time");
    for (size_t i = 0; i < busy.size(); ++i) {
      // After an error or a hang-up, either call says what is wrong.
      if ((busy[i].revents & ~POLLIN) != 0) Advance(ranks[i], /*sending=*/true);
      if ((busy[i].revents & ~POLLOUT) != 0)
        Advance(ranks[i], /*sending=*/false);
    }
  }
  if (status_.ok()) --done;
  return status_;
}

void SocketMesh::Advance(int peer, bool sending) {
  const int socket = peers_[peer].socket.get();
  auto& transfers = sending ? peers_[peer].sends : peers_[peer].receives;
  while (status_.ok() && !transfers.empty()) {
    auto& [left, done] = transfers.front();
    if (!left.empty()) {
      const ssize_t moved =
          sending ? send(socket, left.data(), left.size(),
                         MSG_DONTWAIT | MSG_NOSIGNAL)
                  : recv(socket, left.data(), left.size(), MSG_DONTWAIT);
      if (moved == 0) status_ = LostRank(peer, "it hung up");
      if (moved < 0 && errno != EAGAIN)
        status_ = LostRank(peer, std::strerror(errno));
      if (moved > 0) left = left.subspan(moved);
      if (!left.empty()) return;
    }
    ++*done;
    transfers.pop_front();
  }
}

}  // namespace lockstep
