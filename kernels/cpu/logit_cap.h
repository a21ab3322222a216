#pragma once

#include <cstdint>

#include "kernels/tensor.h"

namespace lockstep::cpu {

// One token's logits under CrossEntropy's cap, so that a loss's own code need
// know nothing of caps. With a cap of 0 it does nothing.
class CappedRow {
 public:
  // Caps the first `cols` of the token's row into as many floats of `scratch`.
  CappedRow(const Tensor& logits, int64_t token, int64_t cols, float cap,
            float* scratch);

  // Stands in for the op's logits, in the token's row alone.
  const Tensor& logits() const { return capped_; }

  // Once logits() holds its gradient, replaces the raw logits with theirs.
  void PassGradientBack() const;

 private:
  Tensor raw_;
  Tensor capped_;
  float cap_;
};

}  // namespace lockstep::cpu
