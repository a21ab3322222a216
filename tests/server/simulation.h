// The coordinator's real state machine, among simulated nodes, users and
// faults.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/status.h"

namespace lockstep {

struct SimulationOptions {
  uint64_t seed = 1;
  int nodes = 1000;  // Each has 8 GPUs, of one of two models.
  int jobs = 10'000;
  int most_workers = 512;
  double seconds_between_faults = 2;
  // With users there is a policy. Their quotas add up to twice the cluster, and
  // the first ones submit far more than the last.
  int users = 0;
};

struct SimulationReport {
  double simulated_seconds = 0;
  int64_t events = 0;
  std::map<std::string, int> faults;
  std::map<std::string, int> endings;  // Jobs, by state.
  int64_t attempts = 0;
  size_t longest_queue = 0;
  // The share of all GPUs that held a worker, while any job was queued.
  double utilisation = 0;
  // The share that did work which reached a checkpoint.
  double goodput = 0;
  // The longest that a user with work within their quota had no job running.
  double longest_user_wait = 0;
  // Of each event that started or stopped a worker, in processor time.
  std::vector<double> decision_seconds;
};

// Runs until every job has ended.
// Errors: INTERNAL, saying which invariant broke, and when.
absl::StatusOr<SimulationReport> Simulate(const SimulationOptions& options);

}  // namespace lockstep
