#pragma once

#include <algorithm>
#include <optional>

#include "lockstep/v1/job.pb.h"
#include "server/cluster/policy.h"

namespace lockstep {

// Adds one attempt's time, tokens and cost to its job's usage.
class UsageMeter {
 public:
  UsageMeter() = default;
  UsageMeter(Seconds now, int devices, std::optional<double> hourly_price)
      : since_(now), devices_(devices), hourly_price_(hourly_price) {}

  // A step that an earlier attempt also took is not new.
  void CountStep(const v1::StepMetrics& step, bool is_new, Seconds now,
                 v1::Usage& usage);
  void CountTime(Seconds now, v1::Usage& usage);
  // What CountTime would add to the running time.
  double UncountedSeconds(Seconds now) const {
    return std::max(0.0, (now - since_).count() - counted_seconds_);
  }

 private:
  Seconds since_{};
  int devices_ = 0;
  std::optional<double> hourly_price_;
  double stepping_seconds_ = 0;
  double counted_seconds_ = 0;
};

}  // namespace lockstep
