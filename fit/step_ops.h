// What a worker's step computes, from a dry run of the engine's own layers.
#pragma once

#include <vector>

#include "model/description.h"
#include "plan/workload.h"
#include "worker/engine/op_cost.h"

namespace lockstep {

struct CountedOp {
  OpCost cost;
  // The part of a matmul's bytes that is weights or their gradients, and so is
  // the same for any number of tokens.
  double parameter_bytes = 0;
};

// By the usual convention, without the scores that attention's backward pass
// finds again.
double FlopsOf(const std::vector<CountedOp>& ops);

// A worker's all-to-alls, where workers split sequences.
struct Exchanges {
  int64_t count = 0;
  double sent_bytes = 0;
};

struct StepOps {
  // Of one full micro-batch, with every token trained. The classifier goes
  // both ways, and backward includes recomputation.
  std::vector<CountedOp> forward;
  std::vector<CountedOp> classifier;
  std::vector<CountedOp> backward;
  // A teacher's forward pass. Its head counts with the classifier.
  std::vector<CountedOp> teacher;
  // The gradients' norm and the optimizer, once a step.
  std::vector<CountedOp> update;
  // What goes to the host in a micro-batch's forward, and back in its backward.
  double offloaded_bytes = 0;
  Exchanges exchanges;  // Of one micro-batch, on the busiest worker.
};

// It needs no device, and no memory for the model.
StepOps CountStepOps(const ModelDescription& model, const Workload& workload);

// What MFU counts: the operations that a step cannot do without. That leaves
// out recomputation, and the classifier's for tokens that are not trained.
struct UsefulFlops {
  UsefulFlops(const ModelDescription& model, Workload work, double tokens,
              double trained_tokens);

  // The rate if each matmul ran at its own type's peak.
  double PeakGiven(double compute_type_peak) const;

  double all = 0;
  double in_fp8 = 0;
};

}  // namespace lockstep
