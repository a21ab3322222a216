#pragma once

#include <memory>
#include <vector>

#include "comm/communication_lane.h"

namespace lockstep {

// One rank's streams for computation, communication and uploads, and the spans
// that they have timed.
// Ownership: borrows its arguments. Its destructor waits for the queued work,
// so whatever that uses must outlive it.
class RankStreams {
 public:
  RankStreams(Device& device, Communicator& communicator, ShardGroups groups)
      : device_(device),
        compute_(device, StreamRole::kCompute),
        transfer_(device, StreamRole::kTransfer),
        lane_(device, compute_, communicator, groups) {}

  Device& device() { return device_; }
  TimedStream& compute() { return compute_; }
  TimedStream& transfer() { return transfer_; }
  CommunicationLane& lane() { return lane_; }

  // Waits for the queued computation, and collects the spans that have ended.
  absl::Status Drain();
  const std::vector<StreamSpan>& spans() const { return spans_; }

  // Copies a dense tensor to the host, and drains.
  absl::Status Download(const Tensor& from, void* to);

  // From here until EndTrace, the spans are kept for TakeTrace. Their times
  // start now.
  absl::Status BeginTrace();
  std::vector<StreamSpan> TakeTrace() { return std::exchange(trace_, {}); }
  void EndTrace() { trace_origin_.reset(); }

 private:
  Device& device_;
  std::unique_ptr<Event> trace_origin_;
  std::vector<StreamSpan> spans_;  // From the last Drain.
  std::vector<StreamSpan> trace_;
  TimedStream compute_;
  TimedStream transfer_;
  CommunicationLane lane_;
};

}  // namespace lockstep
