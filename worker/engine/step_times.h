#pragma once

#include <vector>

#include "comm/timed_stream.h"

namespace lockstep {

// Where one rank's device spent a step. StepMetrics says what each means.
struct StepTimes {
  double forward_seconds = 0;
  double backward_seconds = 0;
  double optimizer_seconds = 0;
  double exposed_communication_seconds = 0;
  double communication_seconds = 0;
  int64_t communication_bytes = 0;
};

StepTimes SumStepTimes(const std::vector<StreamSpan>& spans);

}  // namespace lockstep
