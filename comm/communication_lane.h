#pragma once

#include <memory>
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

  Communicator& communicator() { return communicator_; }
  Stream& stream() { return *stream_; }

  // An event that lives as long as the lane.
  Event& NewEvent();

  // Holds later communication until the computation queued so far is done.
  void FollowCompute();

  // Holds later computation until `event`, or all communication so far, is
  // done.
  void AwaitEvent(const Event& event);
  void AwaitAll();

  // How long computation waited since the last call. Synchronize it first.
  double TakeExposedSeconds();

 private:
  struct TimedWait {
    Event* before;
    Event* after;
  };

  Device& device_;
  Stream& compute_;
  Communicator& communicator_;
  std::vector<std::unique_ptr<Event>> events_;
  Event& computed_;
  Event& communicated_;
  std::vector<TimedWait> waits_;  // Grows during the first step only.
  size_t waits_used_ = 0;
  std::unique_ptr<Stream> stream_;
};

}  // namespace lockstep
