#include "comm/communication_lane.h"

namespace lockstep {
namespace {

class MutedCommunicator final : public Communicator {
 public:
  explicit MutedCommunicator(const Communicator& real) : real_(real) {}

  int rank() const override { return real_.rank(); }
  int size() const override { return real_.size(); }
  void AllReduce(const Tensor& /*data*/, Stream& /*stream*/) override {}
  void ReduceScatter(const Tensor& /*data*/, Stream& /*stream*/) override {}
  void AllGather(const Tensor& /*data*/, Stream& /*stream*/) override {}

 private:
  const Communicator& real_;
};

}  // namespace

CommunicationLane::CommunicationLane(Device& device, Stream& compute,
                                     Communicator& communicator)
    : device_(device),
      compute_(compute),
      communicator_(communicator),
      computed_(NewEvent()),
      communicated_(NewEvent()),
      stream_(device.CreateStream(StreamRole::kCommunication)) {}

CommunicationLane::~CommunicationLane() {
  compute_.Synchronize().IgnoreError();
  stream_->Synchronize().IgnoreError();
}

void CommunicationLane::SetMuted(bool muted) {
  muted_ = muted ? std::make_unique<MutedCommunicator>(communicator_) : nullptr;
}

Event& CommunicationLane::NewEvent() {
  return *events_.emplace_back(device_.CreateEvent());
}

void CommunicationLane::FollowCompute() {
  compute_.Record(computed_);
  stream_->Wait(computed_);
}

void CommunicationLane::AwaitEvent(const Event& event) {
  // Alone, a rank waits for no one, and at most for the lane's thread to wake.
  if (communicator_.size() == 1) return compute_.Wait(event);
  if (waits_used_ == waits_.size())
    waits_.push_back({device_.CreateTimedEvent(), device_.CreateTimedEvent()});
  const TimedWait& wait = waits_[waits_used_++];
  compute_.Record(*wait.before);
  compute_.Wait(event);
  compute_.Record(*wait.after);
}

void CommunicationLane::AwaitAll() {
  stream_->Record(communicated_);
  AwaitEvent(communicated_);
}

double CommunicationLane::ExposedSeconds(size_t wait_count) const {
  double seconds = 0;
  for (size_t i = 0; i < wait_count; ++i)
    seconds += waits_[i].after->SecondsSince(*waits_[i].before);
  return seconds;
}

}  // namespace lockstep
