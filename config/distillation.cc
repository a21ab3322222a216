#include "config/distillation.h"

#include "base/text.h"
#include "config/key_errors.h"
#include "hub/hub_download.h"
#include "model/hf_config.h"
#include "output/exports.h"

namespace lockstep {
namespace {

using Distill = v1::TrainingSpec::Distill;

absl::StatusOr<ModelConfig> ReadTeacherConfig(
    const Distill::Teacher& teacher, const std::function<bool()>& cancelled,
    Resolution& resolution) {
  if (teacher.hub().empty()) {
    resolution.teacher_dir = teacher.path();
    RETURN_IF_ERROR(CheckNotAdapterOnly(teacher.path()));
  } else {
    ASSIGN_OR_RETURN(resolution.teacher_dir,
                     DownloadModel(teacher.hub(),
                                   {.weights = false, .cancelled = cancelled}));
    resolution.job.mutable_teacher()->set_hub_snapshot(
        PinnedName(teacher.hub(), resolution.teacher_dir));
  }
  return ReadModelConfig(resolution.teacher_dir);
}

}  // namespace

Distill DefaultDistill() {
  Distill distill;
  distill.set_temperature(1);
  distill.set_weight(1);
  distill.set_divergence(Distill::DIVERGENCE_FORWARD_KL);
  return distill;
}

absl::Status CheckDistillKeys(const v1::TrainingSpec& training) {
  if (training.objective() != v1::TrainingSpec::OBJECTIVE_DISTILL) {
    if (!training.has_distill()) return absl::OkStatus();
    return InvalidArgument(
        "training.distill applies only with `objective: distill`. Add that, or "
        "remove it.");
  }
  const Distill::Teacher& teacher = training.distill().teacher();
  if (teacher.path().empty() == teacher.hub().empty())
    return InvalidArgument(
        "training.distill.teacher needs one of `path` and `hub`, and has {}.",
        teacher.path().empty() ? "neither" : "both");
  return teacher.path().empty()
             ? absl::OkStatus()
             : CheckAbsolute(kTeacherPathKey, teacher.path());
}

absl::Status ResolveTeacher(const std::function<bool()>& cancelled,
                            Resolution& resolution) {
  v1::ResolvedJob& job = resolution.job;
  if (!job.spec().training().has_distill()) return absl::OkStatus();
  const Distill::Teacher& teacher = job.spec().training().distill().teacher();
  ASSIGN_OR_RETURN(
      const ModelConfig config,
      AtKey(teacher.hub().empty() ? kTeacherPathKey : kTeacherHubKey,
            ReadTeacherConfig(teacher, cancelled, resolution)));
  *job.mutable_teacher()->mutable_shape() = config.shape;

  const int positions = config.shape.max_positions();
  const int length = job.spec().data().sequence_length();
  if (length <= positions) return absl::OkStatus();
  if (!job.chooses_length())
    return InvalidArgument(
        "data.sequence_length is {}, but the teacher {} has {} positions. Set "
        "it to {} or less.",
        length, teacher.path() + teacher.hub(), positions, positions);
  job.mutable_spec()->mutable_data()->set_sequence_length(positions);
  return absl::OkStatus();
}

std::string DescribeDistillation(const Distill& distill) {
  const double temperature = distill.temperature();
  const std::string rest =
      distill.weight() < 1 ? fmt::format(", plus {:g} times the cross-entropy",
                                         1 - distill.weight())
                           : "";
  return fmt::format(
      "The teacher is {}. A trained token's loss is {:g} times {} at "
      "temperature {:g}{}.",
      OneLine(distill.teacher().path() + distill.teacher().hub()),
      distill.weight() * temperature * temperature,
      distill.divergence() == Distill::DIVERGENCE_REVERSE_KL
          ? "KL(student || teacher)"
          : "KL(teacher || student)",
      temperature, rest);
}

}  // namespace lockstep
