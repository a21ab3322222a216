#include "tests/harness/peer_mesh.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <utility>

namespace lockstep::harness {
namespace {

int OpenSocket(const std::string& name, bool listening) {
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  const int descriptor =
      socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (descriptor < 0) return -1;
  if (listening ? bind(descriptor, generic, sizeof(address)) == 0 &&
                      listen(descriptor, SOMAXCONN) == 0
                : connect(descriptor, generic, sizeof(address)) == 0) {
    return descriptor;
  }
  close(descriptor);
  return -1;
}

}  // namespace

int ListenAt(const std::string& name) { return OpenSocket(name, true); }
int ConnectTo(const std::string& name) { return OpenSocket(name, false); }

PeerMesh::PeerMesh(std::string name, int rank, int rank_count, int listener)
    : name_(std::move(name)),
      rank_(rank),
      listener_(listener),
      wake_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)),
      peers_(rank_count),
      thread_([this] { Serve(); }) {}

PeerMesh::~PeerMesh() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  Wake();
  thread_.join();
  for (const Peer& peer : peers_) {
    if (peer.socket >= 0) close(peer.socket);
  }
  for (const int descriptor : unidentified_) close(descriptor);
  close(listener_);
  close(wake_);
}

std::string PeerMesh::RankAddress(const std::string& name, int rank) {
  return name + "/" + std::to_string(rank);
}

void PeerMesh::Send(int rank, const std::string& message) {
  const std::lock_guard lock(mutex_);
  const uint64_t bytes = message.size();
  Peer& peer = peers_[rank];
  peer.unsent.append(reinterpret_cast<const char*>(&bytes), sizeof(bytes));
  peer.unsent += message;
  Transfer(peer);
  Wake();
}

void PeerMesh::SendToAll(const std::string& message) {
  for (int i = 0; i < std::ssize(peers_); ++i) {
    if (i != rank_) Send(i, message);
  }
}

bool PeerMesh::Flushed() {
  const std::lock_guard lock(mutex_);
  return std::ranges::all_of(peers_, [](const Peer& peer) {
    return peer.hung_up || peer.unsent.empty();
  });
}

std::optional<std::vector<std::string>> PeerMesh::ReceiveFromAll() {
  const std::lock_guard lock(mutex_);
  for (int i = 0; i < std::ssize(peers_); ++i) {
    if (i != rank_ && peers_[i].messages.empty()) return std::nullopt;
  }
  std::vector<std::string> messages(peers_.size());
  for (int i = 0; i < std::ssize(peers_); ++i) {
    if (i == rank_) continue;
    messages[i] = std::move(peers_[i].messages.front());
    peers_[i].messages.pop_front();
  }
  return messages;
}

std::optional<std::string> PeerMesh::Receive(int rank) {
  const std::lock_guard lock(mutex_);
  std::deque<std::string>& messages = peers_[rank].messages;
  if (messages.empty()) return std::nullopt;
  std::string message = std::move(messages.front());
  messages.pop_front();
  return message;
}

bool PeerMesh::IsLost(int rank) {
  const std::lock_guard lock(mutex_);
  return peers_[rank].hung_up && peers_[rank].messages.empty();
}

int PeerMesh::LostPeer() {
  for (int i = 0; i < std::ssize(peers_); ++i) {
    if (IsLost(i)) return i;
  }
  return -1;
}

void PeerMesh::Wake() const { eventfd_write(wake_, 1); }

void PeerMesh::Serve() {
  constexpr int kRetryMilliseconds = 2;
  std::unique_lock lock(mutex_);
  bool connected = false;
  while (!stopping_) {
    connected = connected || ConnectPeers();
    std::vector<pollfd> waits{{.fd = wake_, .events = POLLIN}};
    for (Peer& peer : peers_) {
      Transfer(peer);
      if (peer.socket < 0 || peer.hung_up) continue;
      waits.push_back({.fd = peer.socket, .events = POLLIN});
      if (!peer.unsent.empty()) waits.back().events |= POLLOUT;
    }
    lock.unlock();
    poll(waits.data(), waits.size(), connected ? -1 : kRetryMilliseconds);
    eventfd_t ignored = 0;
    eventfd_read(wake_, &ignored);
    lock.lock();
  }
}

// Each rank calls the lower ones, and begins by saying who it is.
bool PeerMesh::ConnectPeers() {
  for (int i = 0; i < rank_; ++i) {
    Peer& peer = peers_[i];
    if (peer.socket >= 0) continue;
    peer.socket = ConnectTo(RankAddress(name_, i));
    if (peer.socket >= 0)
      send(peer.socket, &rank_, sizeof(rank_), MSG_NOSIGNAL);
  }
  const int accepted =
      accept4(listener_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (accepted >= 0) unidentified_.push_back(accepted);
  std::erase_if(unidentified_, [&](int descriptor) {
    int rank = -1;
    if (recv(descriptor, &rank, sizeof(rank), 0) < 0 && errno == EAGAIN) {
      return false;
    }
    if (rank > rank_ && rank < std::ssize(peers_) && peers_[rank].socket < 0) {
      peers_[rank].socket = descriptor;
    } else {
      close(descriptor);
    }
    return true;
  });
  return std::ranges::count(peers_, -1, &Peer::socket) == 1;
}

// Only a read marks a peer as gone, so all that it sent is delivered first.
void PeerMesh::Transfer(Peer& peer) {
  if (peer.socket < 0 || peer.hung_up) return;
  if (!peer.unsent.empty()) {
    const ssize_t sent =
        send(peer.socket, peer.unsent.data() + peer.sent_bytes,
             peer.unsent.size() - peer.sent_bytes, MSG_NOSIGNAL);
    if (sent > 0) peer.sent_bytes += sent;
    if (peer.sent_bytes == peer.unsent.size()) {
      peer.unsent.clear();
      peer.sent_bytes = 0;
    }
  }
  char buffer[1 << 16];
  ssize_t count = 0;
  while ((count = recv(peer.socket, buffer, sizeof(buffer), 0)) > 0) {
    peer.received.append(buffer, count);
  }
  peer.hung_up = count == 0 || (errno != EAGAIN && errno != EINTR);
  for (uint64_t bytes = 0; peer.received.size() >= sizeof(bytes);) {
    std::memcpy(&bytes, peer.received.data(), sizeof(bytes));
    if (peer.received.size() - sizeof(bytes) < bytes) break;
    peer.messages.push_back(peer.received.substr(sizeof(bytes), bytes));
    peer.received.erase(0, sizeof(bytes) + bytes);
  }
}

}  // namespace lockstep::harness
