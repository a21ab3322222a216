// Ordered messages between all ranks of one communicator, over Unix sockets in
// the abstract namespace. A thread moves the bytes, so no call ever blocks.
// Threading: any thread may call; StateMutex() is not used.
#pragma once

#include <cstddef>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

namespace lockstep::harness {

// Both return a descriptor, or -1.
int ListenAt(const std::string& name);
int ConnectTo(const std::string& name);

class PeerMesh {
 public:
  // `listener` is this rank's socket at RankAddress(name, rank), and is
  // adopted.
  PeerMesh(std::string name, int rank, int rank_count, int listener);
  ~PeerMesh();

  static std::string RankAddress(const std::string& name, int rank);

  void Send(int rank, const std::string& message);
  void SendToAll(const std::string& message);

  // Whether all that was sent has left this process, or never can.
  bool Flushed();

  // The next message of every peer, by rank, once each has one. This rank's own
  // entry is empty.
  std::optional<std::vector<std::string>> ReceiveFromAll();

  // That peer's next message, if it has come.
  std::optional<std::string> Receive(int rank);

  // Whether that peer has hung up and has no message waiting.
  bool IsLost(int rank);
  // A rank that has hung up and has no message waiting, or -1.
  int LostPeer();

 private:
  struct Peer {
    int socket = -1;
    bool hung_up = false;
    std::string unsent;
    size_t sent_bytes = 0;
    std::string received;  // The start of the next message.
    std::deque<std::string> messages;
  };

  void Serve();
  void Wake() const;
  bool ConnectPeers();
  static void Transfer(Peer& peer);

  const std::string name_;
  const int rank_;
  const int listener_;
  const int wake_;
  std::vector<int> unidentified_;  // Accepted, but yet to say their rank.
  std::mutex mutex_;
  std::vector<Peer> peers_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace lockstep::harness
