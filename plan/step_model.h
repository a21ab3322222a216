// How long a step takes, from the speeds of a worker's device and links.
#pragma once

#include "lockstep/v1/plan.pb.h"
#include "plan/memory_plan.h"

namespace lockstep {

// A ring. A lap of it is a reduce-scatter or an all-gather, and an all-reduce
// is two.
struct RingSpeed {
  double lap_latency_seconds = 0;
  double bytes_per_second = 0;  // One way, for one worker.
};

struct StepSpeeds {
  // Of one micro-batch, with recomputation in backward.
  double forward_seconds = 0;
  double backward_seconds = 0;
  double update_seconds = 0;
  RingSpeed all;
  // Only where there are several shard groups: within one, and among the ranks
  // that hold the same shard.
  RingSpeed group;
  RingSpeed replicas;
};

// Plays the step as the worker queues it: the same buckets, on a stream that
// computes and one that communicates, with the same waits between them.
v1::Plan::StepEstimate EstimateStep(const ModelDescription& model,
                                    const Workload& work, bool overlap,
                                    const StepSpeeds& speeds);

// For one token. Backward includes recomputation.
struct StepFlops {
  StepFlops(const ModelDescription& model, const Workload& work);

  double forward() const { return blocks.forward + head.forward; }
  double backward() const { return blocks.backward + head.backward; }

  Flops blocks;
  Flops head;
  Flops in_fp8;  // Part of `blocks`.
};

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

// What a worker sends in a step.
double WireBytesPerStep(const ModelDescription& model, const Workload& work);

}  // namespace lockstep
