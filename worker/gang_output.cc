#include "worker/gang_output.h"

#include <filesystem>
#include <thread>

#include "base/allowed_paths.h"
#include "base/file_lock.h"
#include "base/secrets.h"
#include "base/signals.h"
#include "base/stopwatch.h"
#include "output/output_layout.h"
#include "output/output_record.h"
#include "output/saved_job.h"
#include "proto/policy_job.h"
#include "worker/storage/checkpoint/checkpoint.h"
#include "worker/storage/job_exports.h"
#include "worker/storage/job_identity.h"

namespace lockstep {
namespace {

constexpr const char* kBranchKey = "branch-sequences";

// A file with a fresh random name, which no copy of the folder can hold.
absl::StatusOr<std::string> LeaveMarker(const std::string& folder) {
  std::string path = JoinPath(folder, "marker-" + RandomHex(8));
  RETURN_IF_ERROR(CreateMarker(path));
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
         folder.size() >= output.size() && folder != ParentFolder(folder);
         folder = ParentFolder(folder))
      ListFolder(folder).IgnoreError();
  }
  return absl::OkStatus();
}

std::string MarkerKey(int rank) { return fmt::format("marker/{}", rank); }

std::filesystem::path WayToParent(const v1::JobSpec& branch) {
  return std::filesystem::path(branch.branch_from().output_dir())
      .lexically_relative(branch.output_dir());
}

// A branch's record keeps the path that its parent had when it began. The
// parent may since have moved, and is then known by its id. If it is gone, or
// the record is older than that, it is known by its place beside the branch.
void RecognizeParent(const v1::JobSpec& spec, internal::OutputRecord& ours) {
  constexpr const char* kPathKey = "branch_from.output_dir";
  const auto parent =
      ReadOutputRecord(spec.branch_from().output_dir()).value_or(std::nullopt);
  const auto stored =
      ReadOutputRecord(spec.output_dir()).value_or(std::nullopt);
  const std::string now = parent ? parent->folder_id() : "";
  const std::string then = stored ? stored->parent_folder_id() : "";
  ours.set_parent_folder_id(then.empty() ? now : then);
  if (!stored || !stored->identity().contains(kPathKey)) return;
  const auto saved = ReadSavedJob(spec.output_dir());
  const bool is_same =
      !now.empty() && !then.empty()
          ? now == then
          : saved.ok() && WayToParent(saved->job().spec()) == WayToParent(spec);
  if (is_same)
    (*ours.mutable_identity())[kPathKey] = stored->identity().at(kPathKey);
}

absl::StatusOr<JobIdentity> IdentityOf(const v1::ResolvedJob& job,
                                       const JobInputs& inputs) {
  internal::StoredFile weights;
  weights.set_name(inputs.text.model_dir);
  ASSIGN_OR_RETURN(*weights.mutable_checksum(),
                   inputs.weights.model.checksum());
  JobIdentity identity = JobIdentity::Of(job, inputs.data, weights);
  if (job.spec().has_branch_from())
    RecognizeParent(job.spec(), identity.record);
  if (inputs.weights.adapter.checksum) {
    ASSIGN_OR_RETURN(
        (*identity.record.mutable_identity())["model.adapter_checksum"],
        inputs.weights.adapter.checksum());
  }
  if (job.has_teacher()) {
    ASSIGN_OR_RETURN(
        (*identity.record
              .mutable_identity())["training.distill.teacher.weights_checksum"],
        inputs.teacher.checksum());
  }
  for (const internal::StoredFile& source : inputs.export_files.sources) {
    // Each node keeps a model from the Hub in a cache of its own.
    if (job.hub_snapshot().empty() ||
        !IsAtOrUnder(source.name(), inputs.text.model_dir))
      *identity.record.add_other_inputs() = source;
  }
  return identity;
}

absl::Status CheckSameInputs(const std::string& output_dir,
                             const JobIdentity& identity) {
  ASSIGN_OR_RETURN(const auto stored, ReadOutputRecord(output_dir));
  if (!stored) return AttemptClaim::Lost(output_dir);
  std::string difference = identity.DescribeDifference(*stored);
  if (difference.empty()) difference = identity.FindUnknownInput(*stored);
  if (difference.empty()) return absl::OkStatus();
  return FailedPrecondition(
      "This node's inputs differ from rank 0's: {}. Give every node the same "
      "files.",
      difference);
}

struct BranchPoint {
  std::string checkpoint;
  int64_t sequences = 0;
};

absl::StatusOr<BranchPoint> FindBranchPoint(const v1::BranchSpec& branch,
                                            const JobIdentity& identity,
                                            CoordinatorLink& link) {
  ASSIGN_OR_RETURN(const CheckpointFolder kept,
                   FindKeptCheckpoint(branch.output_dir(), branch.step()));
  ASSIGN_OR_RETURN(const auto parent, ReadOutputRecord(branch.output_dir()));
  if (!parent)
    return FailedPrecondition(
        "{} has no {}, so its job is unknown. Restore it.", branch.output_dir(),
        kOutputRecordName);
  if (const std::string difference = identity.DescribeOtherModel(*parent);
      !difference.empty()) {
    return FailedPrecondition(
        "This job cannot branch from {}: {}. Undo that change, or start from "
        "the model that `lockstep export` makes of that step.",
        branch.output_dir(), difference);
  }
  ASSIGN_OR_RETURN(const Checkpoint opened,
                   OpenCheckpoint(kept.path, Verify::kChecksums));
  if (TakesRollouts(identity.spec)) {
    link.Warn(fmt::format("It branches from step {} of {}.", kept.step,
                          branch.output_dir()));
    return BranchPoint{kept.path};
  }
  const bool same_data = identity.HasSameData(*parent);
  link.Warn(fmt::format(
      "It branches from step {} of {}, {}.", kept.step, branch.output_dir(),
      same_data
          ? "at the same place in the data"
          : "and starts at the beginning of its own data, which differs"));
  if (!same_data) return BranchPoint{kept.path};
  // Version 1 of a checkpoint does not say.
  const int64_t full_steps =
      kept.step *
      std::atoll(parent->identity().at("training.global_batch_size").c_str());
  return BranchPoint{kept.path, opened.origin.sequences.value_or(full_steps)};
}

absl::StatusOr<GangOutput> ClaimOutput(const internal::TrainTask& task,
                                       const JobInputs& inputs,
                                       CoordinatorLink& link) {
  GangOutput output;
  ASSIGN_OR_RETURN(const JobIdentity identity, IdentityOf(task.job(), inputs));
  const v1::JobSpec& spec = task.job().spec();
  // First, so that a branch that is refused leaves no record to be undone.
  std::optional<BranchPoint> branch;
  if (spec.has_branch_from() && !ListKeptCheckpoints(spec.output_dir()).ok()) {
    ASSIGN_OR_RETURN(branch,
                     FindBranchPoint(spec.branch_from(), identity, link));
  }
  const OutputFolder::Claimant claimant{
      .job_id = task.id().job_id(),
      .attempt = task.id().attempt(),
      .folder_id = task.folder_id(),
      .owner = task.owner(),
      .is_admin = task.by_admin(),
      .needed = [&link, at_start = task.needed()] {
        return link.needed_outputs().value_or(at_start);
      }};
  ASSIGN_OR_RETURN(output.folder,
                   OutputFolder::Claim(spec.output_dir(), identity, claimant));
  RETURN_IF_ERROR(JobExports(*output.folder).RemoveUnfinished());
  link.ReportFolder(output.folder->id());
  if (!output.folder->correction().empty())
    link.Warn(output.folder->correction());
  std::vector<std::string> notices;
  ASSIGN_OR_RETURN(output.checkpoint, output.folder->FindCheckpoint(notices));
  for (const std::string& notice : notices) link.Notify(notice);
  output.claim = output.folder->claim();
  if (branch && output.checkpoint.empty()) {
    output.checkpoint = branch->checkpoint;
    output.branch_sequences = branch->sequences;
  }
  RETURN_IF_ERROR(SaveJob(spec.output_dir(), inputs.recorded_job,
                          inputs.export_files.contents));

  RETURN_IF_ERROR(link.Put(MarkerKey(0), output.claim.marker));
  RETURN_IF_ERROR(link.Put("checkpoint", output.checkpoint));
  RETURN_IF_ERROR(link.Put(
      kBranchKey,
      output.branch_sequences ? std::to_string(*output.branch_sequences) : ""));
  link.Enter(internal::Progress::CONNECTING);
  for (int rank = 1; rank < task.job().spec().resources().workers(); ++rank) {
    ASSIGN_OR_RETURN(const std::string theirs, link.Get(MarkerKey(rank)));
    if (theirs.empty()) continue;
    RETURN_IF_ERROR(AwaitMarker(task, theirs, rank));
    RETURN_IF_ERROR(RemoveRecursively(theirs));
  }

  return output;
}

absl::StatusOr<GangOutput> JoinOutput(const internal::TrainTask& task,
                                      const JobInputs& inputs,
                                      CoordinatorLink& link) {
  std::optional<JobIdentity> identity;
  if (task.first_on_node()) {
    ASSIGN_OR_RETURN(identity, IdentityOf(task.job(), inputs));
  }
  link.Enter(internal::Progress::CONNECTING);
  ASSIGN_OR_RETURN(const std::string theirs, link.Get(MarkerKey(0)));
  GangOutput output{.claim = {theirs}};
  std::string ours;
  if (identity) {
    RETURN_IF_ERROR(AwaitMarker(task, theirs, 0));
    RETURN_IF_ERROR(CheckSameInputs(task.job().spec().output_dir(), *identity));
    ASSIGN_OR_RETURN(ours, LeaveMarker(output.claim.folder()));
  }
  RETURN_IF_ERROR(link.Put(MarkerKey(task.id().rank()), ours));
  ASSIGN_OR_RETURN(output.checkpoint, link.Get("checkpoint"));
  ASSIGN_OR_RETURN(const std::string sequences, link.Get(kBranchKey));
  if (!sequences.empty()) output.branch_sequences = std::stoll(sequences);
  return output;
}

}  // namespace

UniqueFd HoldBranchPoint(const internal::TrainTask& task) {
  const v1::JobSpec& spec = task.job().spec();
  if (task.id().rank() != 0 || !spec.has_branch_from()) return {};
  const ScopedFileConfinement confinement{AllowedPaths(std::vector<std::string>(
      task.allowed_paths().begin(), task.allowed_paths().end()))};
  if (ListKeptCheckpoints(spec.output_dir()).ok()) return {};
  // If it is gone, FindBranchPoint says so.
  const auto kept = FindKeptCheckpoint(spec.branch_from().output_dir(),
                                       spec.branch_from().step());
  return kept.ok() ? HoldFile(ManifestPath(kept->path)).value_or(UniqueFd())
                   : UniqueFd();
}

absl::StatusOr<GangOutput> OpenGangOutput(const internal::TrainTask& task,
                                          const JobInputs& inputs,
                                          CoordinatorLink& link) {
  return task.id().rank() == 0 ? ClaimOutput(task, inputs, link)
                               : JoinOutput(task, inputs, link);
}

}  // namespace lockstep
