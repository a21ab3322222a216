#pragma once

#include "worker/engine/arena.h"
#include "worker/engine/stores/parameter_access.h"

namespace lockstep {

// The frozen parameters that are always whole and ready.
// Ownership: borrows the arena.
class FrozenWeights final : public WeightAccess {
 public:
  FrozenWeights(const Arena& arena, DType compute)
      : layout_(arena.plan().frozen),
        bytes_(arena[arena.plan().frozen_weights]),
        compute_(compute) {}

  Tensor Stored(const Parameter& parameter) override {
    return ViewOf(parameter, bytes_.At(0, layout_.ExtentOf(parameter).begin),
                  compute_);
  }

 private:
  const ParameterLayout& layout_;
  Tensor bytes_;
  DType compute_;
};

}  // namespace lockstep
