// What is remembered of a running attempt, to judge it by. It is bounded, and
// is not stored.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/internal/telemetry.pb.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

// One rank's step, in seconds. The first eight parts add up to `wall`.
struct StepSample {
  float compute() const { return forward + backward; }
  // What the other ranks wait for, data aside.
  float work() const { return compute() + optimizer + idle; }

  float data_wait = 0;
  float forward = 0;
  float backward = 0;
  float exposed = 0;
  float optimizer = 0;
  float checkpoint = 0;
  float validation = 0;
  float idle = 0;
  float wall = 0;
  float communication = 0;
  float sent_bytes = 0;
  float tokens = 0;
  float input_tokens = 0;
  float loss_scale = 0;
  float effective_experts = 0;
  bool skipped = false;
};

// A mean in which about the last 30 values count.
class RecentMean {
 public:
  void Add(double value);
  // Whether there are enough values to go by.
  bool known() const { return count_ >= 3; }
  double value() const { return mean_; }

 private:
  double mean_ = 0;
  int count_ = 0;
};

// A rank's GPU since the steps began.
struct GpuTrend {
  internal::GpuReading latest;
  double latest_seconds = 0;
  // The share of its highest clock that each reason takes away.
  RecentMean thermal_loss;
  RecentMean power_loss;
  RecentMean utilization;
  RecentMean watts;
  // The processes there that are not the job's, and their share of its time.
  std::vector<internal::GpuReading::Process> strangers;
  RecentMean strangers_share;
  // If NVML's process ids are of another namespace, the rank's own is among
  // them.
  bool worker_is_unknown = false;
};

struct NodeTrend {
  struct Mark {
    internal::Telemetry telemetry;  // Without GPUs.
    // Rank 0's, by then.
    int64_t steps = 0;
    double sent_bytes = 0;
  };

  // Counters are compared with `baseline`, which is at most ten minutes old.
  Mark baseline;
  Mark next_baseline;
  Mark latest;
};

class Observations {
 public:
  struct Rank {
    int last_step = 0;
    std::deque<StepSample> steps;  // Consecutive, up to `last_step`.
    GpuTrend gpu;
  };
  // Of rank 0, for what is too rare to be seen in the recent steps.
  struct Totals {
    int64_t steps = 0;
    double seconds = 0;
    double sent_bytes = 0;
    int64_t checkpoint_stalls = 0;
    double checkpoint_seconds = 0;
    int64_t validations = 0;
    double validation_seconds = 0;
  };

  Observations() = default;
  explicit Observations(int workers) : ranks_(workers) {}

  void HearStep(int rank, const v1::StepMetrics& step);
  // Returns the joules that the rank's GPU has used since its last reading.
  std::optional<double> HearNode(const v1::Job& job, int rank,
                                 const internal::Telemetry& telemetry);

  const std::vector<Rank>& ranks() const { return ranks_; }
  const std::map<std::string, NodeTrend>& nodes() const { return nodes_; }
  const Totals& totals() const { return totals_; }

 private:
  void HearPorts(const std::string& node, const internal::Telemetry& telemetry);

  std::vector<Rank> ranks_;
  std::map<std::string, NodeTrend> nodes_;
  Totals totals_;
};

}  // namespace lockstep
