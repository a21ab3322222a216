#pragma once

#include <functional>
#include <future>
#include <set>
#include <string>
#include <vector>

#include "base/file.h"
#include "lockstep/internal/worker_task.pb.h"
#include "output/checkpoint_folders.h"
#include "output/validation_history.h"
#include "worker/storage/attempt_claim.h"
#include "worker/storage/job_identity.h"
#include "worker/storage/kernel_choices.h"

namespace lockstep {

// One attempt's hold on a job's output folder. Only rank 0 has one.
// docs/output.md shows the layout.
class OutputFolder {
 public:
  // Which start of which of a coordinator's jobs.
  struct Claimant {
    std::string job_id;
    int attempt;
    // Of the folder that the job's earlier starts used, if any did.
    std::string folder_id;
    std::string owner;
    bool is_admin;
    // What other jobs need of the folder just now. Any thread may call it.
    std::function<internal::NeededOutputs()> needed;
  };

  // The checkpoints that stay.
  struct Retention {
    int newest = 1;
    int best = 0;
    ValidationHistory validations;
    // The validations before this step were lost with the metrics file.
    int known_from_step = 0;
  };

  // Locks the folder and takes its next attempt number. A folder that is in
  // use, or holds another job's work, is refused and left as it is. Only an
  // earlier start of the same job is pushed out, since it has been given up.
  static absl::StatusOr<OutputFolder> Claim(const std::string& path,
                                            const JobIdentity& identity,
                                            const Claimant& claimant = {});

  // This attempt writes checkpoints only under here.
  std::string AttemptFolder() const;
  const AttemptClaim& claim() const { return claim_; }
  const std::string& id() const { return id_; }
  const std::string& path() const { return path_; }
  std::string TensorBoardFolder() const;
  int attempt() const { return attempt_; }
  // Whether an earlier start of the same job had it last, and may still run.
  bool taken_over() const { return taken_over_; }
  // What the job's owner should know of how it differs from the job that began
  // here.
  const std::string& correction() const { return correction_; }

  // Until some are kept here, those of `parent_dir`, if that is given.
  absl::StatusOr<KernelChoices> ReadKernelChoices(
      const std::string& parent_dir = "") const;
  absl::Status KeepKernelChoices(const KernelChoices& choices) const;

  // The newest sound checkpoint, or "" if none was ever published. Damaged
  // ones, and those of another folder, are passed over with a notice each. If
  // all are, or all were removed from a finished job, that is an error.
  absl::StatusOr<std::string> FindCheckpoint(std::vector<std::string>& notices);

  // The sound checkpoint of this step, or "".
  absl::StatusOr<std::string> FindCheckpointOf(int step) const;

  // Validations up to this step were on other data than the job now has.
  int other_validation_through_step() const {
    return other_validation_through_step_;
  }

  // Fails once the folder is gone or a later attempt has started. This one must
  // then change nothing.
  absl::Status CheckCurrent() const;

  // claim().Check() for a caller that must not wait for a bucket, where it
  // gives the answer to an earlier call.
  absl::Status WatchClaim() const;

  // Removes the other checkpoints, with those found damaged and saves that
  // never ended. Those that are needed or held stay.
  absl::Status Prune(const Retention& retention) const;

  internal::NeededOutputs NeededByOthers() const {
    return needed_ ? needed_() : internal::NeededOutputs();
  }

 private:
  OutputFolder(std::string path, UniqueFd lock, int attempt)
      : path_(std::move(path)), lock_(std::move(lock)), attempt_(attempt) {}

  // Up to this attempt's, published or not, newest first.
  absl::StatusOr<std::vector<CheckpointFolder>> ListCheckpoints() const;

  absl::Status CheckIsOurs(const std::string& checkpoint) const;

  std::string path_;
  UniqueFd lock_;
  int attempt_;
  AttemptClaim claim_;
  std::string id_;
  bool has_checkpoints_without_id_ = false;
  bool taken_over_ = false;
  int other_validation_through_step_ = 0;
  std::string correction_;
  std::set<std::string> damaged_;
  mutable std::future<absl::Status> claim_check_;
  std::function<internal::NeededOutputs()> needed_;
};

}  // namespace lockstep
