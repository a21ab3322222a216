#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/status.h"
#include "config/job_file.h"
#include "lockstep/v1/job_service.pb.h"
#include "proto/endpoint.h"

namespace lockstep::cli {

// The coordinator's API, with errors that a person can act on. Every call has a
// deadline. One that loses a coordinator which it had reached tries again.
// Threading: any thread may call any method.
class Client {
 public:
  // It connects on first use.
  explicit Client(const Endpoint& endpoint);

  // An error in the job is given the file and the line. `request` needs no
  // spec, and gets a random id if it has none.
  absl::StatusOr<v1::Job> CreateJob(const JobFile& file,
                                    v1::CreateJobRequest request = {}) const;
  // The same for several jobs, of which it queues all or none.
  absl::StatusOr<v1::Sweep> CreateSweep(const std::vector<JobFile>& files,
                                        v1::CreateSweepRequest request) const;
  absl::StatusOr<v1::Job> GetJob(const std::string& id) const;
  absl::StatusOr<v1::Job> CancelJob(const std::string& id) const;
  absl::StatusOr<v1::Job> PauseJob(const std::string& id) const;
  absl::StatusOr<v1::Job> ResumeJob(const std::string& id) const;
  absl::StatusOr<v1::DeleteJobResponse> DeleteJob(const std::string& id) const;
  absl::StatusOr<v1::ListJobsResponse> ListJobs(
      const v1::ListJobsRequest& request) const;
  absl::StatusOr<v1::ListNodesResponse> ListNodes(bool show_absent) const;
  absl::StatusOr<v1::Node> DrainNode(const std::string& name, bool undo) const;
  absl::StatusOr<v1::ListUsageResponse> ListUsage() const;
  absl::StatusOr<v1::ListChangesResponse> ListChanges(
      int64_t after_cursor) const;
  absl::StatusOr<v1::Diagnosis> DiagnoseJob(const std::string& id) const;
  absl::StatusOr<v1::Job> MoveJob(const std::string& id,
                                  const std::string& node) const;
  // It is not tried again.
  absl::Status TraceJob(
      const std::string& id, int steps,
      const std::function<void(std::string_view)>& on_piece) const;

  // The rest outlast the coordinator's restarts, and repeat nothing.

  // False once the call has ended.
  using SendPiece = std::function<bool(const v1::UploadFilesRequest&)>;
  // Returns the folder's id, once `send_missing` has sent all that it lacks.
  absl::StatusOr<std::string> UploadFolder(
      const v1::CreateFolderRequest& request,
      const std::function<absl::Status(const v1::CreateFolderResponse&,
                                       const SendPiece&)>& send_missing) const;
  // `take` keeps the request's `received` up to date.
  absl::Status DownloadModel(
      const v1::DownloadModelRequest& request,
      const std::function<absl::Status(v1::DownloadModelResponse&)>& take)
      const;
  // `request` may be of any size. It waits for as long as the job does.
  absl::StatusOr<v1::StepMetrics> StepJob(v1::StepJobRequest request) const;
  // Returns the job as it ended.
  absl::StatusOr<v1::Job> WatchJob(
      const std::string& id, int64_t after_cursor,
      const std::function<void(const v1::JobEvent&)>& on_event) const;
  absl::Status ReadLogs(
      const std::string& id, int64_t after_cursor, bool follow,
      const std::function<void(const v1::LogLine&)>& on_line) const;

 private:
  struct Connection;

  std::shared_ptr<Connection> connection_;
};

}  // namespace lockstep::cli
