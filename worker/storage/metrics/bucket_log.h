#pragma once

#include <mutex>
#include <string>
#include <thread>

#include "base/buckets.h"

namespace lockstep {

// A growing file in a bucket, where nothing can be appended. It is kept in
// memory, and a thread uploads it whole every few seconds.
// Threading: any thread may call.
class BucketLog {
 public:
  // `contents` are what the object already holds.
  BucketLog(std::string path, std::string contents, Buckets::Guard guard);

  // Never waits for the store.
  void Append(std::string_view bytes);
  // Uploads what is new.
  absl::Status Sync();

 private:
  void SyncRegularly(const std::stop_token& stop);

  const std::string path_;
  const Buckets::Guard guard_;
  std::mutex mutex_;
  std::string contents_;
  std::mutex upload_mutex_;
  size_t uploaded_bytes_;
  std::jthread thread_;
};

}  // namespace lockstep
