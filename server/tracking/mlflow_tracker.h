#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "server/tracking/mlflow_run.h"

namespace lockstep {

// Keeps MLflow up to date with the jobs, on a thread that no job waits for.
// What cannot be sent is tried again later.
// Threading: any thread may call any method.
class MlflowTracker {
 public:
  struct Jobs {
    // Oldest first.
    std::function<std::vector<TrackedJob>()> list;
    // The job has ended and MLflow has all of it, so it need not be listed.
    std::function<void(const std::string& id)> finish;
  };

  MlflowTracker(const MlflowSettings& settings, Jobs jobs);

  // Waits until all so far is sent, unless the server fails or falls silent.
  absl::Status Flush();

 private:
  void Run(const std::stop_token& stop);
  absl::Status SendAll(MlflowClient& client);
  absl::Status Send(MlflowClient& client, const TrackedJob& tracked);

  const MlflowSettings settings_;
  const Jobs jobs_;
  std::map<std::string, MlflowRun> runs_;  // By folder id; the thread's own.
  Mutex mutex_;
  std::condition_variable_any changed_;
  int64_t rounds_wanted_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t rounds_begun_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t rounds_done_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status last_result_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace lockstep
