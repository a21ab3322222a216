#pragma once

#include <array>

#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/stores/bucket_shard.h"

namespace lockstep {

// AdamW with clipping and loss scaling, on whatever a rank owns. Its methods
// only queue work. Ownership: borrows the layout, the stream and the scalars.
class AdamWRule {
 public:
  // What it keeps for each parameter, beside the master weights.
  static constexpr std::array<const char*, 2> kStateNames = {"moment1",
                                                             "moment2"};

  AdamWRule(const v1::JobSpec& spec, const ParameterLayout& trained,
            Stream& stream, const StepInputs* inputs, UpdateState* state);

  // Decides whether to skip the step, and how much to clip. `gradient_squares`
  // is the sum over all ranks, so they all decide alike.
  void BeginStep(const double* gradient_squares);
  void Update(const BucketShard& shard);

 private:
  const v1::OptimizerSpec::AdamW adamw_;
  const v1::TrainingSpec training_;
  const ParameterLayout& layout_;
  Stream& stream_;
  const StepInputs* inputs_;
  UpdateState* state_;
};

}  // namespace lockstep
