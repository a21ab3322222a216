#include "worker/engine/update/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace lockstep {

double ScheduleFactor(const v1::ScheduleSpec& schedule, int step,
                      int total_steps) {
  const int warmup_steps =
      schedule.has_warmup_fraction()
          ? static_cast<int>(
                std::ceil(schedule.warmup_fraction() * total_steps - 1e-9))
          : schedule.warmup_steps();
  if (step <= warmup_steps) return static_cast<double>(step) / warmup_steps;
  if (schedule.kind() == v1::ScheduleSpec::KIND_CONSTANT) return 1;
  int before_decay = warmup_steps;
  if (schedule.kind() == v1::ScheduleSpec::KIND_WSD) {
    const int decay_steps =
        schedule.has_decay_steps() ? schedule.decay_steps() : total_steps / 5;
    before_decay = std::max(before_decay, total_steps - decay_steps);
  }
  if (step <= before_decay) return 1;
  const double progress = static_cast<double>(step - 1 - before_decay) /
                          (total_steps - before_decay);
  const double left = schedule.kind() == v1::ScheduleSpec::KIND_COSINE
                          ? (1 + std::cos(std::numbers::pi * progress)) / 2
                          : 1 - progress;
  return schedule.final_fraction() + (1 - schedule.final_fraction()) * left;
}

}  // namespace lockstep
