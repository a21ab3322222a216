#include "worker/storage/kept_model.h"

#include <algorithm>

#include "base/file_lock.h"
#include "hub/hub_download.h"
#include "model/description.h"
#include "output/metrics_lines.h"
#include "output/output_layout.h"
#include "output/output_record.h"
#include "worker/storage/checkpoint/checkpoint.h"
#include "worker/storage/hugging_face/starting_weights.h"

namespace lockstep {
namespace {

absl::StatusOr<CheckpointFolder> FindBest(const std::string& output_dir,
                                          std::string& notice) {
  ASSIGN_OR_RETURN(const auto kept, ListKeptCheckpoints(output_dir));
  ASSIGN_OR_RETURN(const MetricsDigest metrics,
                   MetricsDigest::Read(output_dir));
  const std::vector<ValidationHistory::Entry> ranked =
      metrics.validations.BestFirst();
  for (const auto& [step, loss] : ranked) {
    const auto found = std::ranges::find(kept, step, &CheckpointFolder::step);
    if (found == kept.end()) continue;
    if (step != ranked.front().step)
      notice = fmt::format(
          "Step {} had a lower validation loss, {:.4f} against {:.4f}, but has "
          "no checkpoint. checkpoint.keep_best keeps such steps.",
          ranked.front().step, ranked.front().loss, loss);
    return *found;
  }
  return FailedPrecondition(
      "No step that {} keeps was validated, so none is the best. Use --step.",
      output_dir);
}

// A running job may prune the choice before it is held, and then has a newer.
absl::StatusOr<CheckpointFolder> ChooseAndHold(
    const std::string& output_dir, const internal::CheckpointChoice& choice,
    KeptModel& kept) {
  constexpr int kMostTries = 100;
  for (int tries = 1;; ++tries) {
    kept.notice.clear();
    absl::StatusOr<CheckpointFolder> folder =
        choice.best() ? FindBest(output_dir, kept.notice)
                      : FindKeptCheckpoint(output_dir, choice.step());
    // Listing is no snapshot: it can miss both the old one and the new.
    if (!folder.ok() && tries >= 3) return folder;
    if (!folder.ok()) continue;
    absl::StatusOr<UniqueFd> hold = HoldFile(ManifestPath(folder->path));
    if (absl::IsNotFound(hold.status()) && tries < kMostTries) continue;
    RETURN_IF_ERROR(hold.status());
    kept.hold = std::make_shared<const UniqueFd>(*std::move(hold));
    return folder;
  }
}

// A checkpoint holds only what trains.
absl::Status OpenFrozenWeights(const std::string& output_dir,
                               const internal::OutputRecord& record,
                               KeptModel& kept) {
  v1::ResolvedJob job = kept.job;
  const v1::ModelSpec& spec = job.spec().model();
  if (!spec.has_lora() && spec.freeze().empty() &&
      job.shape().wrapper().empty() &&
      std::ranges::none_of(ModelDescription(job.shape()).parameters(),
                           &Parameter::is_constant))
    return absl::OkStatus();
  if (!job.shape().adapter_holds_tables())
    job.mutable_spec()->mutable_model()->clear_adapter();
  const auto checksum = record.identity().find("model.weights_checksum");
  const bool pretrained = checksum != record.identity().end();
  std::string model_dir = spec.path();
  if (pretrained && !job.hub_snapshot().empty()) {
    ASSIGN_OR_RETURN(model_dir, DownloadModel(job.hub_snapshot(), {}));
  }
  const absl::StatusOr<StartingWeights> start =
      StartingWeights::Open(job, model_dir);
  RETURN_IF_ERROR(WithContext(
      "The job's frozen weights come from its starting model", start.status()));
  ASSIGN_OR_RETURN(const std::string found, start->model.checksum());
  if (pretrained && found != checksum->second) {
    return FailedPrecondition(
        "The weights in {} are not those that the job in {} started from. "
        "Restore them.",
        model_dir, output_dir);
  }
  kept.values.start = start->all;
  kept.values.wrapping = start->model.wrapping;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<KeptModel> KeptModel::Open(
    const std::string& output_dir, const internal::CheckpointChoice& choice) {
  KeptModel kept;
  ASSIGN_OR_RETURN(const CheckpointFolder folder,
                   ChooseAndHold(output_dir, choice, kept));
  ASSIGN_OR_RETURN(const Checkpoint checkpoint,
                   OpenCheckpoint(folder.path, Verify::kChecksums));
  ASSIGN_OR_RETURN(const auto record, ReadOutputRecord(output_dir));
  ASSIGN_OR_RETURN(const internal::SavedJob saved, ReadSavedJob(output_dir));
  const std::string& origin = checkpoint.origin.folder_id;
  if (!record || (!origin.empty() && origin != record->folder_id()))
    return DataLoss("{} is not a checkpoint of the job that {} names.",
                    folder.path, JoinPath(output_dir, kOutputRecordName));
  kept.step = folder.step;
  kept.job = saved.job();
  kept.values.trained = checkpoint.saved(kMasterWeights);
  ASSIGN_OR_RETURN(kept.files.contents, ReadSavedFiles(output_dir, saved));
  RETURN_IF_ERROR(OpenFrozenWeights(output_dir, *record, kept));
  return kept;
}

}  // namespace lockstep
