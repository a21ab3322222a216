#pragma once

#include <condition_variable>
#include <map>
#include <mutex>

#include "comm/communicator.h"

namespace lockstep {

// For ranks that are threads of one process.
class LocalRendezvous final : public Rendezvous {
 public:
  absl::Status Put(const std::string& key, const std::string& value) override {
    const std::lock_guard lock(mutex_);
    values_[key] = value;
    changed_.notify_all();
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> Get(const std::string& key) override {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return values_.contains(key); });
    return values_[key];
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::string> values_;
};

}  // namespace lockstep
