#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "base/subprocess.h"
#include "lockstep/internal/worker_task.pb.h"

namespace lockstep {

// A running lockstep-worker. It exits by itself if this process dies.
// Threading: one thread calls Wait, and any may call Stop.
class WorkerProcess {
 public:
  // A training worker's output is collected, and only Stop signals it. Any
  // other shares our terminal.
  static absl::StatusOr<std::unique_ptr<WorkerProcess>> Start(
      const internal::WorkerTask& task);

  pid_t pid() const { return process_->pid(); }

  // Asks it to stop, and kills it if it has not after `grace`. Of several
  // deadlines the earliest holds. `kind` is how such a kill is reported.
  void Stop(std::chrono::seconds grace, internal::WorkerOutcome::Kind kind);

  // Hands on each line of its output, and returns once it is reaped.
  internal::WorkerOutcome Wait(
      const std::function<void(const std::string& line)>& on_line);

 private:
  WorkerProcess() = default;

  void KillAtDeadline(const std::stop_token& stop);

  std::unique_ptr<Subprocess> process_;
  UniqueFd control_;
  UniqueFd output_;
  std::mutex mutex_;
  std::condition_variable_any deadline_moved_;
  std::optional<std::chrono::steady_clock::time_point> deadline_;
  internal::WorkerOutcome::Kind kind_if_killed_ =
      internal::WorkerOutcome::CRASHED;
  bool killed_ = false;
  std::jthread killer_;
};

}  // namespace lockstep
