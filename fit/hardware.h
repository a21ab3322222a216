// What a plan knows of the machines that a job would run on.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>

#include "base/status.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

// Tensor Cores that have FP8 multiply it this much faster than BF16.
inline constexpr double kFp8SpeedUp = 2;

struct Hardware {
  std::string name;
  // A CPU node's memory and cores are shared among the job's workers on it.
  bool shared = false;
  int workers_per_node = 1;
  double memory_bytes = 0;
  // A GPU node's own memory, where that is known.
  double host_memory_bytes = INFINITY;
  // Taken by each worker's process, libraries and workspaces.
  double runtime_bytes = 0;
  // Matmuls reach full speed at about this many tokens.
  int micro_batch_tokens = 0;

  bool has_fp8 = true;
  bool is_hopper = false;  // Only its matmuls fuse a gated activation.

  // Whether the speeds are this very model's.
  bool known_model = false;
  // Nominal speeds, for estimates only. Links are one way, for one worker.
  double half_flops = 0;
  double single_flops = 0;
  double memory_bytes_per_second = 0;
  double local_link_bytes_per_second = 0;
  double network_bytes_per_second = 0;
  double host_link_bytes_per_second = 0;
  // Of one hop of a ring.
  double local_latency_seconds = 0;
  double network_latency_seconds = 0;

  // Where someone has measured one worker, these replace the nominal speeds.
  double measured_flops = 0;
  double measured_link_bytes_per_second = 0;
};

// Nodes of eight, such as "a100-80gb".
absl::StatusOr<Hardware> NamedGpu(const std::string& name);

// A node with `count` such GPUs. A model that is not in our table is given the
// speeds of the nearest that is, or else an RTX 4090's. The node's memory is 0
// if it is not known.
Hardware GpuNode(const v1::Gpu& gpu, int count, int64_t node_memory_bytes = 0);

// A node of this machine's kind with the given memory, running up to `slots`
// workers.
Hardware CpuNode(int64_t memory_bytes, int slots);

}  // namespace lockstep
