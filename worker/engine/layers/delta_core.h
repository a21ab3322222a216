// The part of a gated DeltaNet that looks across tokens. Each head's is its
// own.
#pragma once

#include <vector>

#include "kernels/device.h"

namespace lockstep {

struct DeltaCore {
  // Their results, side by side, are the rule's queries, keys and values.
  std::vector<ConvolutionForward> convolutions;
  DeltaGatesForward gates;
  DeltaRuleForward rule;
};

struct DeltaCoreGradients {
  Tensor d_out;
  // Room, each like what it is the gradient of.
  Tensor d_convolved;
  Tensor d_log_decay;
  Tensor d_beta;
  // The results. The parameters' are added to, and absent if they are frozen.
  std::vector<Tensor> d_inputs;
  Tensor d_a;
  Tensor d_b;
  std::vector<Tensor> d_taps;
  Tensor d_a_log;
  Tensor d_dt_bias;
};

void MakeRuleInputs(const DeltaCore& core, Stream& stream);
void ForwardCore(const DeltaCore& core, Stream& stream);
// The rule's inputs must be in place.
void BackwardCore(const DeltaCore& core, const DeltaCoreGradients& gradients,
                  Stream& stream);

}  // namespace lockstep
