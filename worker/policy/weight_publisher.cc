#include "worker/policy/weight_publisher.h"

#include "base/buckets.h"
#include "base/durable_file.h"
#include "output/policy_steps.h"
#include "worker/storage/hugging_face/hf_export.h"

namespace lockstep {

absl::Status WeightPublisher::Publish(int step) {
  constexpr int64_t kMostCopiedElements = 256 << 20;
  const Trainer& trainer = ready_.trainer;
  const bool copies = !trainer.work().shard_optimizer &&
                      trainer.model().layout().size() <= kMostCopiedElements;
  // A new name each time, which no node's file system has cached.
  const std::string shares =
      JoinPath(ready_.saver.attempt_folder(), fmt::format("shares-{}", step));
  ready_.link.Enter(internal::Progress::SAVING);
  ASSIGN_OR_RETURN(const ParameterSource trained,
                   copies ? CopyToHost() : GatherThrough(shares));
  if (ready_.output == nullptr) return absl::OkStatus();
  RETURN_IF_ERROR(Write(step, trained));
  return copies ? absl::OkStatus() : RemoveRecursively(shares);
}

absl::StatusOr<ParameterSource> WeightPublisher::CopyToHost() {
  if (ready_.output == nullptr) return ParameterSource();
  ModelInstance& model = ready_.trainer.model();
  const ParameterLayout& layout = model.layout();
  copy_.resize(layout.size());
  std::vector<std::byte> narrow;
  for (const BucketShard& shard : model.shards()) {
    const Tensor& master = shard.master();
    float* to = copy_.data() + shard.owned.begin;
    if (master.dtype == DType::kF32) {
      RETURN_IF_ERROR(model.Download(master, to));
      continue;
    }
    narrow.resize(master.bytes());
    RETURN_IF_ERROR(model.Download(master, narrow.data()));
    ConvertElements(narrow.data(), master.dtype, to, DType::kF32,
                    shard.owned.size());
  }
  return
      [this, &layout](const Parameter& parameter, Range elements, float* out) {
        std::copy_n(
            copy_.data() + layout.ExtentOf(parameter).begin + elements.begin,
            elements.size(), out);
        return absl::OkStatus();
      };
}

// As a checkpoint does, so that no rank holds all the weights.
absl::StatusOr<ParameterSource> WeightPublisher::GatherThrough(
    const std::string& folder) const {
  Trainer& trainer = ready_.trainer;
  ASSIGN_OR_RETURN(const Memory staging,
                   ready_.device.AllocateStaging(CheckpointShare::kPieceBytes));
  RETURN_IF_ERROR(CheckpointShare(trainer, CheckpointShare::Contents::kWeights)
                      .WriteFromDevice(trainer, staging.get(), folder,
                                       ready_.task.id().rank())
                      .status());
  RETURN_IF_ERROR(trainer.exchange().Barrier());
  if (ready_.output == nullptr) return ParameterSource();
  return OpenWeightShares(folder, trainer.work().workers);
}

absl::Status WeightPublisher::Write(int step,
                                    const ParameterSource& trained) const {
  const OutputFolder& output = *ready_.output;
  const JobInputs& inputs = ready_.inputs;
  const std::string path =
      StepFilePath(output.path(), StepFile::kWeights, step);
  // An earlier attempt may have got this far, but no caller has heard of it.
  const auto make_way = [&]() -> absl::Status {
    RETURN_IF_ERROR(output.CheckCurrent());
    return RemoveRecursively(path);
  };
  // A bucket has no renames. Elsewhere, one that is cut short is pruned with
  // the attempt's folder.
  const bool in_place = IsBucketPath(path);
  const std::string partial =
      in_place ? path : JoinPath(output.AttemptFolder(), "weights");
  if (in_place) RETURN_IF_ERROR(make_way());
  RETURN_IF_ERROR(CreateFolder(partial));
  const ExportedValues values{.start = inputs.weights.all,
                              .trained = trained,
                              .wrapping = inputs.weights.model.wrapping};
  const v1::ResolvedJob& job = inputs.recorded_job;
  RETURN_IF_ERROR(
      job.spec().training().policy().publish() ==
              v1::TrainingSpec::Policy::PUBLISH_ADAPTER
          ? ExportAdapter(values, job, partial)
          : ExportModel(values, job, inputs.export_files, {}, partial));
  if (in_place) return output.CheckCurrent();
  RETURN_IF_ERROR(make_way());
  return RenameDurably(partial, path);
}

absl::Status WeightPublisher::Prune(int step) const {
  const v1::JobSpec& spec = ready_.task.job().spec();
  return RemoveStepFilesThrough(spec.output_dir(), StepFile::kWeights,
                                step - spec.training().policy().keep_weights());
}

}  // namespace lockstep
