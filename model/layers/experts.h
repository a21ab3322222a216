#pragma once

#include "model/layers/mlp.h"

namespace lockstep {

// An MLP for every token, whose result is scaled by a sigmoid of its own.
struct SharedExpert {
  LinearLayer gate;
  MlpLayer mlp;

  // Backward replaces both by their gradients.
  BufferId gate_logit;
  BufferId output;
};

// transformers' sparse MoE block: a router, and an MLP for each expert. A token
// has a row for each of the k experts that it picks, so R = N·k.
struct ExpertsLayer {
  std::vector<const LinearLayer*> linear_layers() const {
    if (!shared) return {&router, &experts.in, &experts.out};
    // The shared expert's gradient is not the layer's, so it is not last.
    return {&router,          &shared->gate, &shared->mlp.in,
            &shared->mlp.out, &experts.in,   &experts.out};
  }

  ExpertsSpec spec;
  int index = 0;  // Among the model's layers of experts.
  LinearLayer router;
  MlpLayer experts;  // All of them, over the R rows in their sorted order.
  std::optional<SharedExpert> shared;
  const Parameter* expert_scales = nullptr;

  // The router and the shared expert take turns in its LoRA columns.
  BufferId input;
  BufferId router_input;    // The same buffer, unless the router is scaled.
  BufferId d_router_input;  // Only if it is.
  // The routing, as kernels/ops/experts.h names it.
  BufferId probabilities;
  BufferId picks;
  BufferId weights;
  BufferId scaled_weights;  // The same buffer, if there are no scales.
  BufferId rows;
  BufferId tokens;
  // [R, width]. Backward replaces it by its gradient, and then by that of the
  // experts' input.
  BufferId outputs;
  BufferId d_weights;
  BufferId d_logits;
};

ExpertsLayer Declare(const ExpertsSpec& spec, Declarer& declarer);

// What the load-balancing loss pools over all layers of experts.
struct RoutingTally {
  int64_t layers = 0;
  int64_t experts = 0;
  BufferId pick_counts;  // Backward replaces it by the loss's gradient.
  BufferId probability_sums;
  BufferId losses;
};

RoutingTally DeclareRoutingTally(const std::vector<ExpertsSpec>& layers,
                                 Declarer& declarer);

}  // namespace lockstep
