#pragma once

#include <functional>
#include <memory>
#include <string>

#include "base/status.h"
#include "config/job_file.h"
#include "lockstep/v1/job_service.pb.h"

namespace lockstep::cli {

// The coordinator's API, with errors that a person can act on.
// Threading: any thread may call any method.
class Client {
 public:
  // It connects on first use.
  static absl::StatusOr<Client> Open(const std::string& address);

  // An error in the job is given the file and the line.
  absl::StatusOr<v1::Job> CreateJob(const JobFile& file) const;
  absl::StatusOr<v1::Job> GetJob(const std::string& id) const;
  absl::StatusOr<v1::Job> CancelJob(const std::string& id) const;
  absl::StatusOr<v1::ListJobsResponse> ListJobs() const;
  absl::StatusOr<v1::ListNodesResponse> ListNodes() const;

  // Returns the job as it ended.
  absl::StatusOr<v1::Job> WatchJob(
      const std::string& id,
      const std::function<void(const v1::JobEvent&)>& on_event) const;
  absl::Status ReadLogs(
      const std::string& id, bool follow,
      const std::function<void(const v1::LogLine&)>& on_line) const;

 private:
  struct Connection;

  std::shared_ptr<Connection> connection_;
};

}  // namespace lockstep::cli
