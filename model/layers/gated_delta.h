#pragma once

#include "model/layers/linear.h"
#include "model/layers/norm.h"

namespace lockstep {

// Linear attention, in the terms of kernels/ops/linear_attention.h.
struct GatedDeltaLayer {
  std::vector<const LinearLayer*> linear_layers() const { return {&in, &out}; }

  GatedDeltaSpec spec;
  LinearLayer in;
  // A vector, since it is as small as one: each channel's taps in turn.
  const Parameter* convolution = nullptr;
  const Parameter* a_log = nullptr;
  const Parameter* dt_bias = nullptr;
  NormLayer norm;
  LinearLayer out;
  // The columns of `projected`. The first two are also those of `convolved`.
  Range qk, v, z, b, a;

  BufferId input;
  BufferId projected;
  BufferId convolved;
  BufferId log_decay;
  BufferId beta;
  BufferId attended;  // The delta rule's result.
  BufferId normed;
  BufferId gated;
  BufferId d_attended;  // The gradients of `gated` and `normed` first.
  BufferId d_log_decay;
  BufferId d_beta;
  BufferId d_convolved;
  BufferId d_projected;
};

GatedDeltaLayer Declare(const GatedDeltaSpec& spec, Declarer& declarer);

}  // namespace lockstep
