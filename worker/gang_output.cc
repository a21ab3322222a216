#include "worker/gang_output.h"

#include <fcntl.h>

#include <thread>

#include "base/secrets.h"
#include "base/signals.h"
#include "base/stopwatch.h"
#include "worker/checkpoint/job_identity.h"

namespace lockstep {
namespace {

// A file with a fresh random name, which no copy of the folder can hold.
absl::StatusOr<std::string> LeaveMarker(const std::string& folder) {
  std::string path = JoinPath(folder, "marker-" + RandomHex(8));
  RETURN_IF_ERROR(OpenFile(path, O_WRONLY | O_CREAT | O_EXCL).status());
  return path;
}

absl::Status AwaitMarker(const internal::TrainTask& task,
                         const std::string& marker, int from_rank) {
  const std::string& output = task.job().spec().output_dir();
  for (const Stopwatch waited; !PathExists(marker);
       std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
    if (StopSignalPending())
      return absl::CancelledError("Stopped before any step.");
    if (waited.Seconds() > task.storage_wait_seconds()) {
      return FailedPrecondition(
          "This node does not see what rank {} wrote in {}. Put output_dir on "
          "storage that all nodes share.",
          from_rank, output);
    }
    // Listing a folder makes NFS look again for what it had found missing.
    for (std::string folder = ParentFolder(marker);
         folder.size() >= output.size() && folder != "/";
         folder = ParentFolder(folder))
      ListFolder(folder).IgnoreError();
  }
  return absl::OkStatus();
}

std::string MarkerKey(int rank) { return fmt::format("marker/{}", rank); }

absl::StatusOr<GangOutput> ClaimOutput(const internal::TrainTask& task,
                                       const JobInputs& inputs,
                                       CoordinatorLink& link) {
  GangOutput output;
  ASSIGN_OR_RETURN(
      output.folder,
      OutputFolder::Claim(
          task.job().spec().output_dir(),
          IdentityOf(task.job(), inputs.data, inputs.weights.checksum()),
          {task.id().job_id(), task.id().attempt()}));
  std::vector<std::string> notices;
  ASSIGN_OR_RETURN(output.checkpoint, output.folder->FindCheckpoint(notices));
  for (const std::string& notice : notices) link.Notify(notice);
  output.attempt_folder = output.folder->AttemptFolder();

  ASSIGN_OR_RETURN(const std::string ours, LeaveMarker(output.attempt_folder));
  RETURN_IF_ERROR(link.Put(MarkerKey(0), ours));
  RETURN_IF_ERROR(link.Put("checkpoint", output.checkpoint));
  link.Enter(internal::Progress::CONNECTING);
  for (int rank = 1; rank < task.job().spec().resources().workers(); ++rank) {
    ASSIGN_OR_RETURN(const std::string theirs, link.Get(MarkerKey(rank)));
    if (theirs.empty()) continue;
    RETURN_IF_ERROR(AwaitMarker(task, theirs, rank));
    RETURN_IF_ERROR(RemoveRecursively(theirs));
  }
  RETURN_IF_ERROR(RemoveRecursively(ours));
  return output;
}

absl::StatusOr<GangOutput> JoinOutput(const internal::TrainTask& task,
                                      const JobInputs& inputs,
                                      CoordinatorLink& link) {
  std::optional<internal::OutputRecord> identity;
  if (task.first_on_node())
    identity = IdentityOf(task.job(), inputs.data, inputs.weights.checksum());
  link.Enter(internal::Progress::CONNECTING);
  ASSIGN_OR_RETURN(const std::string theirs, link.Get(MarkerKey(0)));
  GangOutput output{.attempt_folder = ParentFolder(theirs)};
  std::string ours;
  if (identity) {
    RETURN_IF_ERROR(AwaitMarker(task, theirs, 0));
    ASSIGN_OR_RETURN(const std::string difference,
                     OutputFolder::CompareWithRecord(
                         task.job().spec().output_dir(), *identity));
    if (!difference.empty()) {
      return FailedPrecondition(
          "This node's inputs differ from rank 0's: {}. Give every node the "
          "same files.",
          difference);
    }
    ASSIGN_OR_RETURN(ours, LeaveMarker(output.attempt_folder));
  }
  RETURN_IF_ERROR(link.Put(MarkerKey(task.id().rank()), ours));
  ASSIGN_OR_RETURN(output.checkpoint, link.Get("checkpoint"));
  return output;
}

}  // namespace

absl::StatusOr<GangOutput> OpenGangOutput(const internal::TrainTask& task,
                                          const JobInputs& inputs,
                                          CoordinatorLink& link) {
  return task.id().rank() == 0 ? ClaimOutput(task, inputs, link)
                               : JoinOutput(task, inputs, link);
}

}  // namespace lockstep
