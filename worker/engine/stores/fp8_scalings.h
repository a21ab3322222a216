#pragma once

#include <functional>
#include <span>
#include <vector>

#include "comm/communication_lane.h"
#include "worker/engine/arena.h"

namespace lockstep {

// The scales of an FP8 job, the same on every rank. Its methods only queue
// work, and do nothing for another job. Ownership: borrows its arguments.
class Fp8Scalings {
 public:
  static int64_t StagingBytes(const Arena& arena) {
    return std::max<int64_t>(1, arena.plan().fp8_scalings.cols) *
           SizeOf(DType::kF32);
  }

  Fp8Scalings(const Arena& arena, Stream& compute, CommunicationLane& lane,
              Memory staging);

  // On the device. Null for another job.
  Fp8Scaling* table() const;

  // From what magnitudes() gave. With none, every scale is 1 until Calibrate.
  absl::Status Restore(std::span<const float> magnitudes);
  // Takes in what all ranks saw in a step, unless it was skipped.
  void Update(const UpdateState* state);
  bool needs_calibration() const { return needs_calibration_; }
  // Finds the scales from a few runs of `queue_passes` alone.
  void Calibrate(const std::function<void()>& queue_passes);

  // Once the queued work is done.
  std::vector<float> magnitudes() const;

 private:
  std::span<Fp8Scaling> on_host() const;
  void Share(float decay, const UpdateState* state);

  const Tensor all_;
  Stream& compute_;
  CommunicationLane& lane_;
  Memory staging_;
  bool needs_calibration_ = false;
};

}  // namespace lockstep
