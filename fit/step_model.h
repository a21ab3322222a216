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
  // The phases of StepOps. The first three are of one micro-batch.
  double forward_seconds = 0;
  double classifier_seconds = 0;
  double backward_seconds = 0;
  double update_seconds = 0;
  RingSpeed all;
  // Only where there are several shard groups: within one, and among the ranks
  // that hold the same shard.
  RingSpeed group;
  RingSpeed replicas;
  double teacher_seconds = 0;  // Of one micro-batch.
  // Of its all-to-alls, which nothing hides.
  double exchange_seconds = 0;
};

// Plays the step as the worker queues it: the same buckets, on a stream that
// computes and one that communicates, with the same waits between them.
v1::Plan::StepEstimate EstimateStep(const ModelDescription& model,
                                    const Workload& work, bool overlap,
                                    const StepSpeeds& speeds);

// What a worker sends in a step, of gradients and weights.
double WireBytesPerStep(const ModelDescription& model, const Workload& work);

}  // namespace lockstep
