#include "fit/disk_plan.h"

#include <algorithm>
#include <cmath>

#include "config/defaults.h"

namespace lockstep {
namespace {

// A policy job's weights for its sampler. The oldest go once the next are
// whole.
double PublishedBytes(const v1::JobSpec& spec, const DiskSizes& sizes) {
  using Policy = v1::TrainingSpec::Policy;
  if (!spec.training().has_policy()) return 0;
  const Policy& policy = spec.training().policy();
  const int folders =
      std::min(policy.keep_weights() + 1, spec.training().steps());
  return folders *
         (sizes.adapter +
          (policy.publish() == Policy::PUBLISH_MODEL ? sizes.merged : 0));
}

}  // namespace

DiskSpace DiskSpaceFor(const v1::JobSpec& spec, const DiskSizes& sizes,
                       Range steps, int checkpoints) {
  const auto peak = [&](double saves, double kept, int exports) {
    const double saved = checkpoints + saves;
    // An old checkpoint goes only once its successor is whole.
    const double training =
        std::max(1.0, std::min(saved, kept + 1) - checkpoints) *
        sizes.checkpoint;
    // The adapter is published alone before it is merged.
    const double exporting =
        (std::min(saved, kept) - checkpoints) * sizes.checkpoint +
        exports * (sizes.merged + sizes.adapter) +
        (sizes.merged > 0 ? sizes.adapter : 0);
    return std::max(training, exporting) + PublishedBytes(spec, sizes);
  };
  const v1::CheckpointSpec& when = spec.checkpoint();
  const int every = when.every_steps();
  // The last step is always saved, and so is a branch's first.
  int64_t saves = 1;
  if (every > 0 && !spec.evaluation().has_patience())
    saves = std::max(saves, CeilDiv(steps.end, every) - steps.begin / every);
  if (spec.has_branch_from() && checkpoints == 0) ++saves;
  const double least = peak(static_cast<double>(saves), when.keep(), 1);
  const int best = BestStepsKept(spec);
  if (best == 0 && when.every_minutes() == 0 && when.every_epochs() == 0)
    return {least, least};
  return {least, peak(INFINITY, static_cast<double>(when.keep()) + best,
                      best > 0 ? 2 : 1)};
}

}  // namespace lockstep
