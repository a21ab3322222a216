#pragma once

#include <map>
#include <string>
#include <vector>

#include "lockstep/v1/job.pb.h"
#include "server/tracking/mlflow_client.h"

namespace lockstep {

struct TrackedJob {
  v1::Job job;  // With its spec.
  std::string folder_id;
  std::vector<std::string> allowed_paths;
};

// An output folder's run in MLflow. The server itself says what it already has,
// and metrics.jsonl what it should, so nothing about that is stored.
// Errors: after one, open the run again, since the request may have been
// served.
class MlflowRun {
 public:
  // Finds the run, or makes it.
  static absl::StatusOr<MlflowRun> Open(MlflowClient& client,
                                        const TrackedJob& tracked);

  // Sends whatever the server lacks.
  absl::Status Update(MlflowClient& client, const TrackedJob& tracked);

 private:
  using Texts = std::map<std::string, std::string>;
  // Where in metrics.jsonl the last line that was read begins.
  struct Bookmark {
    int64_t offset = 0;
    int64_t step = 0;
    double seconds_before = 0;
  };

  explicit MlflowRun(const Json& run);

  absl::Status SendSettings(MlflowClient& client, const v1::Job& job);
  absl::Status SendMetrics(MlflowClient& client, const TrackedJob& tracked);
  void AddMetrics(const Json& line, double seconds, Json& batch);
  absl::Status SendBatch(MlflowClient& client, const char* kind,
                         Json& batch) const;

  std::string id_;
  std::string status_;
  int64_t start_milliseconds_ = 0;
  Texts parameters_;
  Texts tags_;
  std::map<std::string, int64_t> last_steps_;  // By metric.
  Bookmark bookmark_;
};

}  // namespace lockstep
