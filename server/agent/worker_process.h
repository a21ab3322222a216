#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "base/subprocess.h"
#include "lockstep/internal/worker_report.pb.h"

namespace lockstep {

// A running lockstep-worker. It exits by itself if this process dies.
// Threading: one thread calls Wait, and any may call the rest.
class WorkerProcess {
 public:
  // The calling thread must outlive a training worker, which dies with it.
  // Such a worker's output is collected, and only Stop signals it. Any
  // other shares our terminal.
  static absl::StatusOr<std::unique_ptr<WorkerProcess>> Start(
      const internal::WorkerTask& task);

  pid_t pid() const { return process_->pid(); }

  // Each of the next two has it killed if it is still there after `grace`. Of
  // several deadlines the earliest holds.

  // Asks it to finish its step and save.
  void Stop(std::chrono::seconds grace);
  // Tells it that its gang is broken, so that it aborts what it waits for.
  void Abandon(std::chrono::seconds grace);

  // Answers its `get`.
  void Deliver(const internal::SharedValue& value);

  // Gives it its task, hands on each report and line of output, from two
  // threads, and returns once it is reaped.
  using OnReport = std::function<void(internal::WorkerReport)>;
  internal::WorkerOutcome Wait(const OnReport& on_report);

 private:
  WorkerProcess() = default;

  void KillAfter(std::chrono::seconds grace,
                 internal::WorkerOutcome::Kind kind);
  void KillAtDeadline(const std::stop_token& stop);

  std::unique_ptr<Subprocess> process_;
  UniqueFd control_;
  UniqueFd output_;
  UniqueFd link_;
  internal::WorkerTask task_;  // Until it is sent.
  std::mutex mutex_;
  std::condition_variable_any deadline_moved_;
  std::optional<std::chrono::steady_clock::time_point> deadline_;
  internal::WorkerOutcome::Kind kind_if_killed_ =
      internal::WorkerOutcome::CRASHED;
  bool killed_ = false;
  std::jthread killer_;
};

}  // namespace lockstep
