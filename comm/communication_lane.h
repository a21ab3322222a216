#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "comm/communicator.h"
#include "kernels/device.h"

namespace lockstep {

// The stream that all of a rank's collectives run on, and the two ways in which
// it is ordered against computation. Every wait for it is timed.
// Ownership: borrows its arguments. Its destructor drains both streams.
class CommunicationLane {
 public:
  CommunicationLane(Device& device, Stream& compute,
                    Communicator& communicator);
  ~CommunicationLane();

  Communicator& communicator() { return muted_ ? *muted_ : communicator_; }
  // While muted, collectives do nothing, so that a step can be rehearsed alone.
  void SetMuted(bool muted);
  Stream& stream() { return *stream_; }

  // An event that lives as long as the lane.
  Event& NewEvent();

  // Holds later communication until the computation queued so far is done.
  void FollowCompute();

  // Holds later computation until `event`, or all communication so far, is
  // done.
  void AwaitEvent(const Event& event);
  void AwaitAll();

  // How many waits were queued since the last call.
  size_t TakeWaitCount() { return std::exchange(waits_used_, 0); }
  // How long computation spent in that many, once it is synchronized.
  double ExposedSeconds(size_t wait_count) const;

 private:
  struct TimedWait {
    std::unique_ptr<Event> before;
    std::unique_ptr<Event> after;
  };

  Device& device_;
  Stream& compute_;
  Communicator& communicator_;
  std::unique_ptr<Communicator> muted_;
  std::vector<std::unique_ptr<Event>> events_;
  Event& computed_;
  Event& communicated_;
  std::vector<TimedWait> waits_;  // Grows during the first step only.
  size_t waits_used_ = 0;
  std::unique_ptr<Stream> stream_;
};

}  // namespace lockstep
