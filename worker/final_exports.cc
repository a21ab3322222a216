#include "worker/final_exports.h"

#include <map>

#include "base/symlink.h"
#include "config/defaults.h"
#include "output/exports.h"
#include "output/output_layout.h"
#include "worker/storage/checkpoint/checkpoint.h"
#include "worker/storage/hugging_face/hf_export.h"
#include "worker/storage/job_exports.h"

namespace lockstep {
namespace {

class FinalExporter {
 public:
  explicit FinalExporter(const FinishedJob& job)
      : job_(job),
        exports_(job.folder),
        merges_(ExportsMergedModel(job.spec)) {}

  absl::StatusOr<int> Publish() {
    std::optional<ValidationHistory::Entry> best;
    if (BestStepsKept(job_.spec) > 0) {
      ASSIGN_OR_RETURN(best, FindBestStep());
    }
    const bool delivers_best = best && job_.spec.evaluation().has_patience();
    const int step = delivers_best ? best->step : job_.last_step;
    ASSIGN_OR_RETURN(const Step* delivered, Inspect(step));
    // So that no failure of the far larger model costs the adapter.
    const bool adapter_first =
        merges_ && job_.spec.model().has_lora() && delivered->exported.empty();
    if (adapter_first) {
      ASSIGN_OR_RETURN(const std::string adapter,
                       Write(step, /*adapter_only=*/true));
      RETURN_IF_ERROR(exports_.PointAdapterAt(adapter));
    }
    const absl::Status published = PublishModels(
        step, job_.spec.checkpoint().keep_best() > 0 && best ? best->step : 0);
    if (!published.ok() && adapter_first)
      return WithContext(
          fmt::format("The adapter is in {}, but the merged model was not "
                      "written. Run the job again to write it, or set "
                      "export.merged to false",
                      JoinPath(job_.folder.path(), kAdapterLink)),
          published);
    RETURN_IF_ERROR(published);
    job_.link.Poll();
    if (const absl::Status pruned = exports_.RemoveSuperseded(); !pruned.ok())
      job_.link.Notify("Older exports stay for now. " + MessageOf(pruned));
    if (step != job_.last_step)
      job_.link.Warn(fmt::format(
          "The model is that of step {}, whose validation loss is {:.4f}, and "
          "not the last step's (evaluation.patience).",
          step, best->loss));
    return step;
  }

 private:
  // What a step can be delivered from. Either may be empty.
  struct Step {
    std::string exported;  // Whole, and with all that the job asks for.
    std::string checkpoint;
  };

  // The best step that can be exported, which a failed save rules out.
  absl::StatusOr<std::optional<ValidationHistory::Entry>> FindBestStep() {
    const std::vector<ValidationHistory::Entry> ranked =
        job_.metrics.validations().BestFirst();
    for (const ValidationHistory::Entry& entry : ranked) {
      ASSIGN_OR_RETURN(const Step* found, Inspect(entry.step));
      if (found->exported.empty() && found->checkpoint.empty()) continue;
      if (entry.step != ranked.front().step)
        job_.link.Warn(fmt::format(
            "Step {} had the lowest validation loss, {:.4f}, but has no sound "
            "checkpoint. The best that was kept is step {}, with {:.4f}.",
            ranked.front().step, ranked.front().loss, entry.step, entry.loss));
      return entry;
    }
    return std::nullopt;
  }

  absl::Status PublishModels(int step, int best_step) {
    if (best_step > 0) RETURN_IF_ERROR(PublishBest(best_step));
    ASSIGN_OR_RETURN(const std::string exported, ExportOf(step));
    // Last, since a job is done once it has `model`.
    return exports_.PointResultsAt(exported);
  }

  absl::Status PublishBest(int step) {
    ASSIGN_OR_RETURN(const std::string exported, ExportOf(step));
    std::string place = JoinPath(job_.folder.path(), kBestLink);
    // Its owner may have put a folder of their own there.
    if (PathExists(place) && ReadLink(place).empty()) {
      job_.link.Warn(place + " is not a link, so it is left as it is.");
      place = exported;
    } else {
      RETURN_IF_ERROR(exports_.PointBestAt(exported));
    }
    job_.link.Notify(
        fmt::format("The best model, of step {}, is in {}", step, place));
    return absl::OkStatus();
  }

  absl::StatusOr<const Step*> Inspect(int step) {
    if (steps_.contains(step)) return &steps_.at(step);
    Step& found = steps_[step];
    absl::Status damage;
    for (const std::string& exported : exports_.Find(step)) {
      if (merges_ && JobExports::IsAdapterOnly(exported)) continue;
      const absl::Status whole = VerifyExport(exported);
      damage.Update(whole);
      if (!whole.ok()) continue;
      found.exported = exported;
      return &found;
    }
    found.checkpoint = job_.last_checkpoint;
    if (step != job_.last_step) {
      ASSIGN_OR_RETURN(found.checkpoint, job_.folder.FindCheckpointOf(step));
    }
    if (!damage.ok() && !found.checkpoint.empty())
      job_.link.Warn(MessageOf(damage) +
                     " The model is exported again from its checkpoint.");
    return &found;
  }

  // These two take a step that has been inspected.
  absl::StatusOr<std::string> ExportOf(int step) {
    std::string& exported = steps_.at(step).exported;
    if (exported.empty()) {
      ASSIGN_OR_RETURN(exported, Write(step, /*adapter_only=*/!merges_));
    }
    return exported;
  }

  absl::StatusOr<std::string> Write(int step, bool adapter_only) {
    // From the checkpoint, since no one rank need hold all the weights.
    ASSIGN_OR_RETURN(
        const Checkpoint checkpoint,
        OpenCheckpoint(steps_.at(step).checkpoint, Verify::kStructure));
    const JobInputs& inputs = job_.inputs;
    return exports_.Write(step, adapter_only, [&](const std::string& folder) {
      return ExportModel({.start = inputs.weights.all,
                          .trained = checkpoint.saved(kMasterWeights),
                          .wrapping = inputs.weights.model.wrapping},
                         inputs.recorded_job, inputs.export_files,
                         {.adapter_only = adapter_only}, folder);
    });
  }

  const FinishedJob& job_;
  const JobExports exports_;
  const bool merges_;
  std::map<int, Step> steps_;
};

}  // namespace

absl::StatusOr<int> PublishFinalExports(const FinishedJob& job) {
  return FinalExporter(job).Publish();
}

}  // namespace lockstep
