#include "comm/communication_lane.h"

namespace lockstep {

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

Event& CommunicationLane::NewEvent() {
  return *events_.emplace_back(device_.CreateEvent());
}

void CommunicationLane::FollowCompute() {
  compute_.Record(computed_);
  stream_->Wait(computed_);
}

void CommunicationLane::AwaitEvent(const Event& event) {
  if (waits_used_ == waits_.size())
    waits_.push_back({&NewEvent(), &NewEvent()});
  const TimedWait& wait = waits_[waits_used_++];
  compute_.Record(*wait.before);
  compute_.Wait(event);
  compute_.Record(*wait.after);
}

void CommunicationLane::AwaitAll() {
  stream_->Record(communicated_);
  AwaitEvent(communicated_);
}

double CommunicationLane::TakeExposedSeconds() {
  double seconds = 0;
  for (size_t i = 0; i < waits_used_; ++i)
    seconds += waits_[i].after->SecondsSince(*waits_[i].before);
  waits_used_ = 0;
  // Alone, a rank waits only for the lane's thread to wake.
  return communicator_.size() > 1 ? seconds : 0;
}

}  // namespace lockstep
