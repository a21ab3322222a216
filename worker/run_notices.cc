#include "worker/run_notices.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/units.h"
#include "config/defaults.h"
#include "proto/step_size.h"
#include "worker/engine/update/schedule.h"

namespace lockstep {

std::vector<std::string> ScheduleNotices(
    const v1::JobSpec& spec, int total_steps,
    const std::optional<v1::StepMetrics>& resumed) {
  constexpr double kSmallestJump = 0.1;
  const auto rate_at = [&](int step) {
    return spec.optimizer().adamw().learning_rate() *
           ScheduleFactor(spec.schedule(), step, total_steps);
  };
  std::vector<std::string> notices;
  if (spec.schedule().warmup_steps() > total_steps) {
    notices.push_back(fmt::format(
        "schedule.warmup_steps is {}, but the job has only {}, so the learning "
        "rate reaches {:.3g} and never its peak. Shorten the warm-up.",
        spec.schedule().warmup_steps(), Plural(total_steps, "step"),
        rate_at(total_steps)));
  }
  if (!resumed || resumed->step() >= total_steps) return notices;
  const double before = resumed->learning_rate();
  const double now = rate_at(resumed->step());
  if (std::abs(now - before) > kSmallestJump * std::max(now, before)) {
    notices.push_back(fmt::format(
        "The job's length has changed, and its schedule with it: the learning "
        "rate jumps after step {}, which had {:.3g} where the new schedule has "
        "{:.3g}. "
        "`schedule.kind: constant` has no such jump, nor has `wsd` before its "
        "decay.",
        resumed->step(), before, now));
  }
  return notices;
}

std::string SettingsNotice(const v1::JobSpec& spec, int total_steps) {
  return fmt::format("It takes {} of {}. The learning rate is {}.",
                     Plural(total_steps, "step"), DescribeBatch(spec),
                     DescribeRates(spec));
}

std::string ValidationNotice(double initial_loss,
                             const ValidationHistory& losses, int model_step) {
  const auto found = losses.losses().find(model_step);
  if (found == losses.losses().end() || found->second <= initial_loss)
    return "";
  const std::optional<ValidationHistory::Entry> best = losses.Best();
  return fmt::format(
      "The validation loss ended worse than it began: {:.4f}, against {:.4f} "
      "before training. {}, with a new output_dir.",
      found->second, initial_loss,
      best && best->loss < initial_loss
          ? fmt::format("It was lowest at step {}, so train for fewer steps or "
                        "set evaluation.patience",
                        best->step)
          : "Lower optimizer.adamw.learning_rate or train for fewer steps");
}

std::string LossNotice(const v1::StepMetrics& first,
                       const v1::StepMetrics& last, int batch_size) {
  // Nearly three times the perplexity, which is more than usual batches differ
  // by. Smaller ones differ by more.
  const double smallest_rise =
      std::sqrt(std::max(1.0, double{kUsualGlobalBatchSize} / batch_size));
  // A policy's loss follows its advantages, and says nothing of progress.
  if (first.tokens() == 0 || first.has_rollouts() ||
      last.loss() <= first.loss() + smallest_rise)
    return "";
  return fmt::format(
      "The loss ended at {:.3f}, far above the {:.3f} that it began at, so the "
      "model has probably got worse. "
      "Lower optimizer.adamw.learning_rate or add warm-up, with a new "
      "output_dir.",
      last.loss(), first.loss());
}

}  // namespace lockstep
