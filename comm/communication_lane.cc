#include "comm/communication_lane.h"

namespace lockstep {

struct CommunicationLane::Collective {
  const char* name;
  void (Communicator::*queue)(const Tensor&, Stream&);
  // In each, a rank sends all parts of the data but one.
  int laps;
};

CommunicationLane::CommunicationLane(Device& device, TimedStream& compute,
                                     Communicator& communicator,
                                     ShardGroups groups)
    : device_(device),
      compute_(compute),
      communicator_(communicator),
      groups_(groups),
      computed_(NewEvent()),
      communicated_(NewEvent()),
      stream_(device, StreamRole::kCommunication) {}

CommunicationLane::~CommunicationLane() {
  compute_.native().Synchronize().IgnoreError();
  stream_.native().Synchronize().IgnoreError();
}

void CommunicationLane::AllReduce(Among among, const Tensor& data, int bucket) {
  Queue({"all-reduce", &Communicator::AllReduce, 2}, among, data, bucket);
}

void CommunicationLane::ReduceScatter(Among among, const Tensor& data,
                                      int bucket) {
  Queue({"reduce-scatter", &Communicator::ReduceScatter, 1}, among, data,
        bucket);
}

void CommunicationLane::AllGather(Among among, const Tensor& data, int bucket) {
  Queue({"all-gather", &Communicator::AllGather, 1}, among, data, bucket);
}

void CommunicationLane::AllToAll(const PeerTransfers& transfers) {
  if (muted_) {
    for (const PeerTensor& receive : transfers.receives)
      stream_.Run(Zero{receive.data});
    return;
  }
  int64_t bytes = 0;
  for (const auto& [peer, data] : transfers.sends)
    bytes += peer == rank() ? 0 : data.bytes();
  stream_.Begin({.name = "all-to-all",
                 .kind = Activity::Kind::kCollective,
                 .bytes = bytes});
  communicator_.AllToAll(transfers, stream_.native());
  stream_.EndPhase();
}

Communicator& CommunicationLane::Of(Among among) const {
  if (among == Among::kAll || !has_groups()) return communicator_;
  return among == Among::kShardGroup ? *groups_.group : *groups_.replicas;
}

void CommunicationLane::Queue(const Collective& collective, Among among,
                              const Tensor& data, int bucket) {
  if (muted_) return;
  if (const int ranks = size(among); ranks > 1) {
    stream_.Begin(
        {.name = collective.name,
         .kind = Activity::Kind::kCollective,
         .bucket = bucket,
         .bytes = collective.laps * data.bytes() * (ranks - 1) / ranks});
  }
  (Of(among).*collective.queue)(data, stream_.native());
  stream_.EndPhase();
}

Event& CommunicationLane::NewEvent() {
  return *events_.emplace_back(device_.CreateEvent());
}

void CommunicationLane::FollowCompute() {
  compute_.Record(computed_);
  stream_.Wait(computed_);
}

void CommunicationLane::AwaitEvent(const Event& event) {
  // Alone, a rank waits for no one, and at most for the lane's thread to wake.
  if (size() == 1) return compute_.Wait(event);
  const Activity interrupted = compute_.Begin(
      {.name = "wait for communication", .kind = Activity::Kind::kWait});
  compute_.Wait(event);
  compute_.Begin(interrupted);
}

void CommunicationLane::AwaitAll() {
  stream_.Settle();
  stream_.Record(communicated_);
  AwaitEvent(communicated_);
}

}  // namespace lockstep
