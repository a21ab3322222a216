#include "server/coordinator/download_api.h"

#include <future>

#include "absl/cleanup/cleanup.h"
#include "output/exports.h"
#include "output/output_layout.h"
#include "output/output_record.h"
#include "server/agent/worker_process.h"
#include "server/uploads/export_sender.h"

namespace lockstep {
namespace {

constexpr std::chrono::milliseconds kExportPollInterval(50);

struct DownloadedJob {
  v1::Job job;
  std::string folder_id;
  std::vector<std::string> allowed_paths;
};

absl::Status CheckDownload(const v1::DownloadModelRequest& request,
                           const v1::Job& job) {
  const v1::ModelSpec& model = job.spec().model();
  if (request.step() < 0 || (request.step() > 0 && request.best()))
    return InvalidArgument("step must be 1 or more, and not given with best.");
  if (job.attempt() == 0)
    return FailedPrecondition("{} has never started, so it has no model.",
                              job.id());
  if (request.adapter() && !model.has_lora() && model.adapter().empty())
    return FailedPrecondition("{} trains no adapter. Leave out --adapter.",
                              job.id());
  if (request.step() > 0 || request.best() || job.state() == v1::Job::SUCCEEDED)
    return absl::OkStatus();
  return FailedPrecondition(
      "{} has not succeeded, so it has no final model.{}", job.id(),
      job.checkpoint_step() > 0
          ? fmt::format(" Its newest checkpoint is --step {}.",
                        job.checkpoint_step())
          : "");
}

// The export that the job left and the request means, or "" if one must be made
// from a checkpoint.
absl::StatusOr<std::string> FindExport(const v1::DownloadModelRequest& request,
                                       const DownloadedJob& downloaded) {
  const v1::Job& job = downloaded.job;
  const std::string& output_dir = job.spec().output_dir();
  ASSIGN_OR_RETURN(const auto record, ReadOutputRecord(output_dir));
  // It may be another user's by now.
  if (!record ||
      (!downloaded.folder_id.empty() &&
       record->folder_id() != downloaded.folder_id) ||
      (downloaded.folder_id.empty() && record->job_id() != job.id()))
    return FailedPrecondition(
        "The coordinator does not find the output of {} in {}. The folder was "
        "moved or replaced, or only the nodes see it.",
        job.id(), output_dir);
  if (request.step() > 0 || job.state() != v1::Job::SUCCEEDED) return "";
  const bool is_merged = ExportsMergedModel(job.spec());
  const bool is_last_job = record->job_id() == job.id();
  if (request.best()) {
    const std::string best = JoinPath(output_dir, kBestLink);
    const bool serves = is_last_job && (is_merged || request.adapter()) &&
                        job.spec().checkpoint().keep_best() > 0;
    return serves && PathExists(best) ? RealPath(best) : "";
  }
  const std::string result = RealPath(ResultPath(job.spec()));
  std::string folder = is_merged ? result : ParentFolder(result);
  const int step =
      job.spec().evaluation().has_patience() ? job.best_step() : job.step();
  if (is_last_job || FileName(folder).starts_with(ExportPrefix(step)))
    return folder;
  return FailedPrecondition(
      "{} has trained on in the output folder of {}. Download that job, or a "
      "kept --step.",
      record->job_id(), job.id());
}

}  // namespace

absl::Status DownloadApi::DownloadModel(const Caller& caller,
                                        const v1::DownloadModelRequest& request,
                                        const Call& call) {
  ASSIGN_OR_RETURN(
      const DownloadedJob downloaded,
      coordinator_.Read(
          [&](const Cluster& cluster) -> absl::StatusOr<DownloadedJob> {
            ASSIGN_OR_RETURN(const JobRecord* record,
                             cluster.FindJob(request.id()));
            return DownloadedJob{cluster.Describe(*record),
                                 record->stored.folder_id(),
                                 cluster.policy().FoldersFor(record->stored)};
          }));
  const v1::Job& job = downloaded.job;
  RETURN_IF_ERROR(caller.CheckOwns(job.id(), job.owner(), "download"));
  RETURN_IF_ERROR(CheckDownload(request, job));
  {
    const ScopedFileConfinement confinement{
        AllowedPaths(downloaded.allowed_paths)};
    ASSIGN_OR_RETURN(const std::string folder, FindExport(request, downloaded));
    if (!folder.empty())
      return SendExport(folder,
                        request.adapter() || !ExportsMergedModel(job.spec()),
                        request.received(), call.send);
  }
  ASSIGN_OR_RETURN(UserStorage* const storage, storage_.StorageOf(job.owner()));
  ASSIGN_OR_RETURN(const std::string scratch, storage->NewScratchPath());
  const absl::Cleanup remove = [&] {
    RemoveRecursively(scratch).IgnoreError();
  };
  RETURN_IF_ERROR(CreateFolders(scratch));
  internal::ExportTask task;
  task.set_output_dir(job.spec().output_dir());
  task.set_to(JoinPath(scratch, "model"));
  task.mutable_checkpoint()->set_step(request.step());
  task.mutable_checkpoint()->set_best(request.best());
  task.mutable_allowed_paths()->Add(downloaded.allowed_paths.begin(),
                                    downloaded.allowed_paths.end());
  if (!task.allowed_paths().empty()) task.add_allowed_paths(scratch);
  task.set_only_adapter(request.adapter());
  task.set_quiet(true);
  RETURN_IF_ERROR(Export(task, call));
  const ScopedFileConfinement confinement{AllowedPaths({scratch})};
  return SendExport(task.to(), request.adapter(), request.received(),
                    call.send);
}

// In a worker, since only that program has the engine.
absl::Status DownloadApi::Export(const internal::ExportTask& task,
                                 const Call& call) {
  std::unique_lock turn(exporting_, std::defer_lock);
  for (; !turn.try_lock(); std::this_thread::sleep_for(kExportPollInterval)) {
    if (call.cancelled()) return absl::CancelledError("The caller has gone.");
  }
  internal::WorkerTask work;
  *work.mutable_export_model() = task;
  ASSIGN_OR_RETURN(const auto worker, WorkerProcess::Start(work));
  std::future<internal::WorkerOutcome> ended =
      std::async(std::launch::async, [&] { return worker->Wait({}); });
  while (ended.wait_for(kExportPollInterval) != std::future_status::ready) {
    if (call.cancelled()) worker->Stop(std::chrono::seconds(0));
  }
  const internal::WorkerOutcome outcome = ended.get();
  if (outcome.kind() == internal::WorkerOutcome::COMPLETED)
    return absl::OkStatus();
  if (outcome.kind() == internal::WorkerOutcome::CRASHED)
    return FailedPrecondition("The coordinator's export {}.",
                              outcome.message());
  return FailedPrecondition("{}", outcome.message());
}

}  // namespace lockstep
