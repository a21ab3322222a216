// What the checks behind a diagnosis share. Each has a file of its own.
#pragma once

#include <string>
#include <vector>

#include "lockstep/v1/plan.pb.h"
#include "plan/workload.h"
#include "server/diagnosis/diagnose.h"
#include "server/diagnosis/step_table.h"

namespace lockstep {

// A cause that is merely slow is reported from this share of a step up. A fault
// of the hardware has a lower bar, or none.
inline constexpr double kShareWorthReporting = 0.1;

struct Inquiry {
  Inquiry(const AttemptFacts& attempt, const StepTable& steps,
          Hardware devices);

  // The plan for this attempt with `changed` as its spec.
  v1::Plan PlanFor(const v1::JobSpec& changed, const Hardware& devices) const;

  bool on_gpus() const { return !hardware.shared; }
  // The job's nodes, in the order of their ranks.
  std::vector<std::string> Nodes() const;
  // Micro-batches in a step.
  int64_t Passes() const;

  v1::Finding& Report(v1::Finding::Cause cause, double lost_share,
                      const std::string& title, const std::string& evidence,
                      const std::string& advice);
  // Adds the ranks, and their nodes.
  void Blame(v1::Finding& finding, const std::vector<int>& ranks) const;
  // "rank 3 on b", "ranks 3, 4 and 6 others on b and c".
  std::string Describe(const std::vector<int>& ranks) const;

  const v1::Job& job;
  const v1::ResolvedJob& models;  // For their shapes alone.
  const Observations& observations;
  const StepTable& table;
  const Hardware hardware;
  v1::JobSpec spec;  // With the attempt's number of workers.
  Workload work;
  v1::Plan model;  // As if nothing were recomputed.
  std::vector<v1::Finding> findings;
  // The share of the time in collectives that a straggler has been blamed for.
  double stragglers_part_of_collectives = 0;
};

// "a", "a and b", "a, b, c and 5 others".
std::string ListBriefly(const std::vector<std::string>& items);
// "12.5 ms", "3.2 s".
std::string FormatDuration(double seconds);
// "12.5 GB/s".
std::string FormatRate(double bytes_per_second);

v1::Performance MeasurePerformance(const Inquiry& inquiry);
// Stragglers, and what GPUs say of themselves.
void CheckRanks(Inquiry& inquiry);
// Exposed communication, and the ports.
void CheckNetwork(Inquiry& inquiry);
// Input, gaps, checkpoints and the job's own settings.
void CheckStepLoop(Inquiry& inquiry);

}  // namespace lockstep
