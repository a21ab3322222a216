#include "config/policy.h"

#include <algorithm>

#include "proto/policy_job.h"

namespace lockstep {
namespace {

bool TrainsAdapter(const v1::JobSpec& spec) {
  return spec.model().has_lora() || !spec.model().adapter().empty();
}

}  // namespace

void SetPolicyDefaults(const v1::JobSpec& given, v1::JobSpec& defaults) {
  using Policy = v1::TrainingSpec::Policy;
  Policy& policy = *defaults.mutable_training()->mutable_policy();
  policy.set_clip_low(0.2);
  policy.set_clip_high(0.28);
  policy.set_publish(TrainsAdapter(given) ? Policy::PUBLISH_ADAPTER
                                          : Policy::PUBLISH_MODEL);
  policy.set_keep_weights(3);
  policy.set_idle_minutes(30);
  // Rollouts are examples that share rows, as unpacked ones do.
  defaults.mutable_data()->set_packing(false);
  v1::ScheduleSpec& schedule = *defaults.mutable_schedule();
  schedule.set_kind(v1::ScheduleSpec::KIND_CONSTANT);
  if (schedule.has_warmup_fraction()) {
    schedule.clear_warmup_fraction();
    schedule.set_warmup_steps(0);
  }
  // The caller waits while a restart replays the steps since the last one.
  defaults.mutable_checkpoint()->set_every_steps(20);
}

absl::Status CheckPolicyKeys(const v1::JobSpec& given) {
  const v1::TrainingSpec& training = given.training();
  if (!TakesRollouts(given)) {
    if (!training.has_policy()) return absl::OkStatus();
    return InvalidArgument(
        "training.policy applies only with `objective: policy`. Add that, or "
        "remove it.");
  }
  const v1::DataSpec& data = given.data();
  for (const auto& [key, is_set] :
       {std::pair{"data.train", !data.train().empty()},
        {"data.validation", !data.validation().empty()},
        {"data.validation_fraction", data.validation_fraction() > 0},
        {"data.packing", data.packing()},
        {"training.epochs", training.has_epochs()},
        {"checkpoint.every_epochs", given.checkpoint().every_epochs() > 0},
        {"checkpoint.keep_best", given.checkpoint().keep_best() > 0},
        {"evaluation.patience", given.evaluation().has_patience()},
        {"evaluation.at_start", given.evaluation().at_start()}}) {
    if (!is_set) continue;
    return InvalidArgument(
        "{} does not apply to a policy job, which reads no data: each step's "
        "rollouts are sent to it. Remove it.",
        key);
  }
  if (!training.has_steps())
    return InvalidArgument(
        "training.steps is missing. Say how many the job will be sent.");
  if (training.policy().publish() ==
          v1::TrainingSpec::Policy::PUBLISH_ADAPTER &&
      !TrainsAdapter(given))
    return InvalidArgument(
        "training.policy.publish is adapter, but the job has none. Add "
        "model.lora, or use `model`.");
  return absl::OkStatus();
}

absl::Status ResolvePolicyBatch(const v1::JobSpec& given, v1::JobSpec& spec) {
  // Enough for a GPU's largest micro-batch.
  constexpr int kTokensOfPart = 1 << 15;
  constexpr int kMostRowsOfPart = 32;
  const int rows = spec.resources().workers() *
                   std::clamp(kTokensOfPart / spec.data().sequence_length(), 1,
                              kMostRowsOfPart);
  spec.mutable_training()->set_global_batch_size(rows);
  // A spec that the API has returned may be submitted again.
  if (!given.training().has_global_batch_size() ||
      given.training().global_batch_size() == rows)
    return absl::OkStatus();
  return InvalidArgument(
      "training.global_batch_size does not apply to a policy job, whose steps "
      "have as many rollouts as are sent. Remove it.");
}

}  // namespace lockstep
