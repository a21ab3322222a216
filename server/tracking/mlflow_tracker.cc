#include "server/tracking/mlflow_tracker.h"

#include "base/logging.h"

namespace lockstep {
namespace {

constexpr std::chrono::seconds kRoundInterval(2);
constexpr std::chrono::seconds kFlushPatience(5);

}  // namespace

MlflowTracker::MlflowTracker(const MlflowSettings& settings, Jobs jobs)
    : settings_(settings),
      jobs_(std::move(jobs)),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

absl::Status MlflowTracker::Flush() {
  const MutexLock lock(mutex_);
  const int64_t ours = rounds_wanted_ = rounds_begun_ + 1;
  changed_.notify_all();
  while (rounds_done_ < ours) {
    if (changed_.wait_for(mutex_, kFlushPatience) == std::cv_status::timeout)
      return absl::DeadlineExceededError("It is slow to answer.");
  }
  return last_result_;
}

void MlflowTracker::Run(const std::stop_token& stop) {
  MlflowClient client(
      settings_, [&] { return stop.stop_requested(); },
      [this] { changed_.notify_all(); });
  while (!stop.stop_requested()) {
    {
      const MutexLock lock(mutex_);
      changed_.wait_for(mutex_, stop, kRoundInterval, [this] {
        mutex_.AssumeHeld();
        return rounds_wanted_ > rounds_begun_;
      });
      if (stop.stop_requested()) return;
      ++rounds_begun_;
    }
    const absl::Status result = SendAll(client);
    const MutexLock lock(mutex_);
    if (std::exchange(last_result_, result) != result && !result.ok() &&
        !absl::IsCancelled(result))
      LogWarning("MLflow is behind, and will catch up. {}", MessageOf(result));
    ++rounds_done_;
    changed_.notify_all();
  }
}

absl::Status MlflowTracker::SendAll(MlflowClient& client) {
  absl::Status result;
  for (const TrackedJob& tracked : jobs_.list()) {
    const absl::Status sent = Send(client, tracked);
    if (!sent.ok() || tracked.job.has_end_time())
      runs_.erase(tracked.folder_id);
    if (sent.ok() && tracked.job.has_end_time()) jobs_.finish(tracked.job.id());
    result.Update(sent);
    // One job that is refused must not hold up the others.
    if (!sent.ok() && !absl::IsInvalidArgument(sent)) break;
  }
  return result;
}

absl::Status MlflowTracker::Send(MlflowClient& client,
                                 const TrackedJob& tracked) {
  if (!runs_.contains(tracked.folder_id)) {
    ASSIGN_OR_RETURN(MlflowRun run, MlflowRun::Open(client, tracked));
    runs_.emplace(tracked.folder_id, std::move(run));
  }
  return runs_.at(tracked.folder_id).Update(client, tracked);
}

}  // namespace lockstep
