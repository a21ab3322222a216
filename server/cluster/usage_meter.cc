#include "server/cluster/usage_meter.h"

#include <algorithm>

namespace lockstep {

void UsageMeter::CountStep(const v1::StepMetrics& step, bool is_new,
                           Seconds now, v1::Usage& usage) {
  stepping_seconds_ += step.step_seconds();
  CountTime(now, usage);
  if (!is_new || step.skipped()) return;
  usage.set_tokens(usage.tokens() + step.tokens());
  usage.set_useful_seconds(usage.useful_seconds() + step.step_seconds() -
                           step.checkpoint_seconds());
}

void UsageMeter::CountTime(Seconds now, v1::Usage& usage) {
  // Our clock stands still while we are away, but the steps tell of that time.
  const double total = std::max((now - since_).count(), stepping_seconds_);
  const double seconds = total - std::exchange(counted_seconds_, total);
  usage.set_running_seconds(usage.running_seconds() + seconds);
  usage.set_device_seconds(usage.device_seconds() + seconds * devices_);
  if (hourly_price_)
    usage.set_cost(usage.cost() + seconds * devices_ * *hourly_price_ / 3600);
}

}  // namespace lockstep
