#pragma once

#include <vector>

#include "worker/engine/stores/bucket_shard.h"
#include "worker/engine/stores/parameter_access.h"

namespace lockstep {

// A rank's gradients, by parameter for the model and by bucket for the reducer.
// Its methods only queue work. Ownership: borrows its arguments.
class GradientStore final : public GradientAccess {
 public:
  GradientStore(const Arena& arena, const std::vector<BucketShard>& shards,
                bool overlap, Stream& compute, CommunicationLane& lane);

  Tensor Gradient(const Parameter& parameter) override;
  bool IsFirstWrite(const Parameter& parameter) override;
  void Finished(const Parameter& parameter) override;

  // As BucketReducer's.
  void BeginPass(double* squares) { reducer_.BeginPass(squares); }
  void EndPass() { reducer_.EndPass(); }

 private:
  int BucketOf(const Parameter& parameter) const {
    return BucketAt(shards_, layout_.ExtentOf(parameter).begin);
  }

  const ParameterLayout& layout_;
  const std::vector<BucketShard>& shards_;
  BucketReducer reducer_;
};

}  // namespace lockstep
