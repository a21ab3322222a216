// The ops of a step's update. kernels/ops.h has the notation.
#pragma once

#include <cstdint>

#include "kernels/fp8_scaling.h"
#include "kernels/tensor.h"

namespace lockstep {

// What the host tells the device for each step.
struct StepInputs {
  double learning_rate = 0;
  double trained_tokens = 1;  // In the global batch. Under DPO, its pairs.
};

// The optimizer's scalars. They live on the device, so that a step needs no
// round trip to the host.
struct UpdateState {
  // Carried from step to step, and saved in checkpoints.
  double loss_scale = 1;
  int64_t steps_since_overflow = 0;
  int64_t updates = 0;  // Adam's t: skipped steps do not count.
  // Set by PlanUpdate for this step.
  int64_t skipped = 0;
  double grad_norm = 0;           // Unscaled, before clipping.
  double gradient_factor = 0;     // Unscales and clips.
  double moment1_correction = 0;  // 1 - beta1^t
  double moment2_correction = 0;  // 1 - beta2^t
};

// total += the sum of the elements, or of their squares.
struct Sum {
  Tensor in;  // [n] FP32 or compute
  bool squares = false;
  double* total = nullptr;
};

// Decides from the gradient's norm whether to skip the step and how much to
// clip, and moves the loss scale.
struct PlanUpdate {
  const double* gradient_squares = nullptr;  // Their sum, still scaled.
  double max_grad_norm = 0;                  // 0 for no clipping.
  double beta1 = 0;
  double beta2 = 0;
  int64_t scale_growth_steps = 0;  // 0 for a fixed loss scale.
  UpdateState* state = nullptr;
};

// PyTorch's AdamW, unless the step is skipped. It only reads the gradients.
// Compact state has all five tensors in BF16, `weights` the same as `master`,
// and its results rounded as kernels/stochastic_rounding.h says.
struct AdamW {
  Tensor gradients;  // [n] FP32, as are the next three
  Tensor master;
  Tensor moment1;
  Tensor moment2;
  Tensor weights;  // [n] compute: the master weights, rounded; may be `master`
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;
  const StepInputs* inputs = nullptr;
  const UpdateState* state = nullptr;
  // For compact state: the parameter's seed, and where in it the tensors start.
  uint64_t noise_seed = 0;
  int64_t first_element = 0;
};

// Moves a rank's scalings on to the next step. A skipped step's values are
// forgotten, so that taking it again repeats it.
struct UpdateFp8Scalings {
  Tensor all;  // FP32: a row of Fp8Scaling for each rank
  int64_t rank = 0;
  float decay = 0;
  const UpdateState* state = nullptr;  // Optional.

  int64_t count() const {
    return all.cols * SizeOf(all.dtype) / int64_t{sizeof(Fp8Scaling)};
  }
};

}  // namespace lockstep
