#include "worker/storage/metrics/bucket_log.h"

#include <chrono>
#include <condition_variable>

namespace lockstep {

BucketLog::BucketLog(std::string path, std::string contents,
                     Buckets::Guard guard)
    : path_(std::move(path)),
      guard_(std::move(guard)),
      contents_(std::move(contents)),
      uploaded_bytes_(contents_.size()),
      thread_([this](const std::stop_token& stop) { SyncRegularly(stop); }) {}

void BucketLog::Append(std::string_view bytes) {
  const std::lock_guard lock(mutex_);
  contents_ += bytes;
}

absl::Status BucketLog::Sync() {
  const std::lock_guard uploading(upload_mutex_);
  std::unique_lock lock(mutex_);
  if (contents_.size() == uploaded_bytes_) return absl::OkStatus();
  const std::string contents = contents_;
  lock.unlock();
  RETURN_IF_ERROR(InBucket(&Buckets::WriteGuarded, path_, contents, guard_));
  uploaded_bytes_ = contents.size();
  return absl::OkStatus();
}

void BucketLog::SyncRegularly(const std::stop_token& stop) {
  // So that a long file takes little of the network.
  constexpr size_t kBytesPerSecond = 256 << 10;
  std::condition_variable_any stopped;
  while (true) {
    std::unique_lock lock(mutex_);
    stopped.wait_for(
        lock, stop,
        std::chrono::seconds(5 + contents_.size() / kBytesPerSecond),
        [] { return false; });
    if (stop.stop_requested()) return;
    lock.unlock();
    // The next checkpoint reports a failure that lasts.
    Sync().IgnoreError();
  }
}

}  // namespace lockstep
