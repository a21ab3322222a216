#pragma once

#include <memory>
#include <string>

#include "base/file.h"
#include "cli/slurm/slurm_step.h"
#include "config/job_file.h"
#include "proto/endpoint.h"
#include "server/access/credentials.h"

namespace lockstep::cli {

// How the tasks of a Slurm step find and trust its coordinator: a folder of new
// credentials in their working directory, which only their user can open.
class StepCredentials {
 public:
  // For the first task. The folder is removed with the result.
  static absl::StatusOr<std::unique_ptr<StepCredentials>> Create(
      const SlurmStep& step);
  // For the others: waits until the first has published, for the same job.
  static absl::StatusOr<std::unique_ptr<StepCredentials>> Await(
      const SlurmStep& step, const JobFile& job);
  ~StepCredentials();

  absl::StatusOr<Credentials> ForServer() const;
  absl::Status Publish(int port, const JobFile& job);

  absl::StatusOr<Endpoint> ForClient() const;
  absl::StatusOr<Endpoint> ForAgent() const;
  // As words for a shell.
  std::string ClientVariables() const;

 private:
  explicit StepCredentials(const SlurmStep& step);

  absl::Status Open();
  // Through the open folder, since others may be able to rename it.
  std::string PathOf(std::string_view name) const;

  const std::string path_;
  UniqueFd folder_;
  bool removes_folder_ = false;
  std::string address_;
};

}  // namespace lockstep::cli
