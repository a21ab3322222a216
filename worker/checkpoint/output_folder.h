#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "base/file.h"
#include "lockstep/internal/storage.pb.h"
#include "worker/kernel_choices.h"

namespace lockstep {

// One attempt's hold on a job's output folder. Only rank 0 has one.
// docs/output.md shows the layout.
class OutputFolder {
 public:
  // Which start of which of a coordinator's jobs.
  struct Claimant {
    std::string job_id;
    int attempt;
  };

  // Locks the folder and takes its next attempt number. A folder that is in
  // use, or holds another job's work, is refused and left as it is. Only an
  // earlier start of the same job is pushed out, since it has been given up.
  static absl::StatusOr<OutputFolder> Claim(const std::string& path,
                                            internal::OutputRecord identity,
                                            const Claimant& claimant = {});

  // How `identity` differs from that of the folder's job, as a clause; or "".
  static absl::StatusOr<std::string> CompareWithRecord(
      const std::string& path, const internal::OutputRecord& identity);

  // Where any rank of an attempt saves a step.
  static std::string CheckpointFolder(const std::string& attempt_folder,
                                      int step);

  // This attempt writes checkpoints only under here.
  std::string AttemptFolder() const;
  std::string MetricsPath() const;
  std::string TensorBoardFolder() const;
  int attempt() const { return attempt_; }
  // Whether an earlier start of the same job had it last, and may still run.
  bool taken_over() const { return taken_over_; }

  // Empty until some are kept.
  absl::StatusOr<KernelChoices> ReadKernelChoices() const;
  absl::Status KeepKernelChoices(const KernelChoices& choices) const;

  // The tuning.bucket_mib that was picked for `layout`; or 0.
  absl::StatusOr<double> ReadBucketChoice(const std::string& layout) const;
  absl::Status KeepBucketChoice(const std::string& layout, double mib) const;

  // The newest sound checkpoint, or "" if none was ever published. Damaged ones
  // are passed over with a notice each; if all are, or all were
  // removed from a finished job, that is an error.
  absl::StatusOr<std::string> FindCheckpoint(std::vector<std::string>& notices);

  // Fails once a later attempt has started. This one must then change nothing.
  absl::Status CheckCurrent() const;

  // Removes all but the newest `keep` checkpoints, with those found damaged and
  // saves that never ended.
  absl::Status Prune(int keep) const;

  // Whether `model` already points at the export of this step.
  bool HasModel(int step) const;

  // Has `write` fill a new folder, and then points `model` at it.
  absl::Status PublishModel(
      int step,
      const std::function<absl::Status(const std::string& folder)>& write)
      const;

 private:
  OutputFolder(std::string path, UniqueFd lock, int attempt)
      : path_(std::move(path)), lock_(std::move(lock)), attempt_(attempt) {}

  // Up to this attempt's, published or not, newest first.
  absl::StatusOr<std::vector<std::string>> ListCheckpoints() const;

  std::string path_;
  UniqueFd lock_;
  int attempt_;
  bool taken_over_ = false;
  std::set<std::string> damaged_;
};

}  // namespace lockstep
