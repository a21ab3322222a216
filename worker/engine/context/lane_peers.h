#pragma once

#include "comm/communication_lane.h"
#include "worker/engine/context/peers.h"

namespace lockstep {

// Neighbouring ranks of the gang. Their all-to-alls share the lane and the
// communicator of all other collectives. Every rank queues a part of one order,
// so none can wait for another in a circle.
// Ownership: borrows the lane.
class LanePeers final : public ContextPeers {
 public:
  LanePeers(CommunicationLane& lane, int size)
      : lane_(lane), size_(size), first_rank_(lane.rank() / size * size) {}

  int index() const override { return lane_.rank() - first_rank_; }

  void AllToAll(PeerTransfers transfers) override {
    for (PeerTensor& send : transfers.sends) send.peer += first_rank_;
    for (PeerTensor& receive : transfers.receives) receive.peer += first_rank_;
    lane_.FollowCompute();
    lane_.AllToAll(transfers);
    lane_.AwaitAll();
  }

  // NCCL connects two ranks at their first transfer, which should not be in a
  // capture. `scratch` has a row for each.
  void Connect(const Tensor& scratch) {
    PeerTransfers transfers;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == index()) continue;
      transfers.sends.push_back({peer, scratch.Rows({index(), index() + 1})});
      transfers.receives.push_back({peer, scratch.Rows({peer, peer + 1})});
    }
    if (size_ > 1) AllToAll(std::move(transfers));
  }

 private:
  CommunicationLane& lane_;
  const int size_;
  const int first_rank_;
};

}  // namespace lockstep
