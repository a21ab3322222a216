#pragma once

#include "model/layers/experts.h"
#include "model/layers/norm.h"

namespace lockstep {

// Gemma 4's sum of a dense MLP and routed experts, each between two norms. Its
// input is the residual itself, which the router norms once more for itself.
struct MlpAndExpertsLayer {
  // No linear layer reads the input or makes the result, and neither the first
  // nor the last of these takes FP8, so a branch fuses nothing with them.
  std::vector<const LinearLayer*> linear_layers() const {
    return {&experts.router, &mlp.in, &mlp.out, &experts.experts.in,
            &experts.experts.out};
  }

  NormLayer before_mlp;
  MlpLayer mlp;
  NormLayer after_mlp;
  NormLayer before_router;
  NormLayer before_experts;
  ExpertsLayer experts;
  NormLayer after_experts;

  BufferId input;
  BufferId mlp_result;
  BufferId experts_result;
  BufferId part;  // The experts' normed result, or either result's gradient.
  BufferId d_part_input;
};

MlpAndExpertsLayer Declare(const MlpAndExpertsSpec& spec, Declarer& declarer);

}  // namespace lockstep
