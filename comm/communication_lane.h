#pragma once

#include <memory>
#include <vector>

#include "comm/communicator.h"
#include "comm/timed_stream.h"

namespace lockstep {

// The stream that all of a rank's collectives run on, and the two ways in which
// it is ordered against computation. Every collective and every wait is timed.
// Ownership: borrows its arguments. Its destructor drains both streams.
class CommunicationLane {
 public:
  // The ranks that take part in a collective.
  enum class Among : uint8_t { kAll, kShardGroup, kReplicas };

  // Without `groups`, the whole gang stands for both of the narrower sets.
  CommunicationLane(Device& device, TimedStream& compute,
                    Communicator& communicator, ShardGroups groups);
  ~CommunicationLane();

  int rank(Among among = Among::kAll) const { return Of(among).rank(); }
  int size(Among among = Among::kAll) const { return Of(among).size(); }
  bool has_groups() const { return groups_.group != nullptr; }
  TimedStream& stream() { return stream_; }
  // While muted, collectives do nothing, so that a step can be warmed up alone.
  void SetMuted(bool muted) { muted_ = muted; }

  // As the Communicator's. `bucket` only labels them in a trace.
  void AllReduce(Among among, const Tensor& data, int bucket = -1);
  void ReduceScatter(Among among, const Tensor& data, int bucket);
  void AllGather(Among among, const Tensor& data, int bucket = -1);
  // Its peers are ranks of the whole gang. While muted, it receives zeros.
  void AllToAll(const PeerTransfers& transfers);

  // An event that lives as long as the lane.
  Event& NewEvent();

  // Holds later communication until the computation queued so far is done.
  void FollowCompute();

  // Holds later computation until `event`, or all communication so far, is
  // done.
  void AwaitEvent(const Event& event);
  void AwaitAll();

 private:
  struct Collective;

  Communicator& Of(Among among) const;
  void Queue(const Collective& collective, Among among, const Tensor& data,
             int bucket);

  Device& device_;
  TimedStream& compute_;
  Communicator& communicator_;
  const ShardGroups groups_;
  bool muted_ = false;
  std::vector<std::unique_ptr<Event>> events_;
  Event& computed_;
  Event& communicated_;
  TimedStream stream_;
};

}  // namespace lockstep
