#include "worker/engine/step_times.h"

#include <string_view>

namespace lockstep {

StepTimes SumStepTimes(const std::vector<StreamSpan>& spans) {
  StepTimes times;
  for (const auto& [stream, activity, start_seconds, seconds] : spans) {
    const std::string_view name = activity.name;
    if (activity.kind == Activity::Kind::kCollective) {
      times.communication_seconds += seconds;
      times.communication_bytes += activity.bytes;
    } else if (activity.kind == Activity::Kind::kWait) {
      times.exposed_communication_seconds += seconds;
    } else if (stream != StreamRole::kCompute) {
      continue;
    } else if (name == "forward") {
      times.forward_seconds += seconds;
    } else if (name == "classifier") {
      // Its chunks alternate one matmul forward with two backward.
      times.forward_seconds += seconds / 3;
      times.backward_seconds += 2 * seconds / 3;
    } else if (name == "backward") {
      times.backward_seconds += seconds;
    } else {
      times.optimizer_seconds += seconds;
    }
  }
  return times;
}

}  // namespace lockstep
