#pragma once

#include <array>
#include <utility>

#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/stores/bucket_shard.h"

namespace lockstep {

// AdamW with clipping and loss scaling, on whatever a rank owns. Its methods
// only queue work. Ownership: borrows the layout, the stream and the scalars.
class AdamWRule {
 public:
  // Checkpoints store each tensor under its name.
  using NamedState = std::array<std::pair<const char*, Tensor>, 3>;
  static constexpr const char* kMasterName = "master";
  static NamedState StateOf(const BucketShard& shard) {
    return {{{kMasterName, shard.master},
             {"moment1", shard.moments[0]},
             {"moment2", shard.moments[1]}}};
  }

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
