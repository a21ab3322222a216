#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <future>

#include "base/machine.h"
#include "base/status.h"

namespace lockstep {

// Makes a few results at once on other threads, and uses each on the caller's,
// in the order that they were added. The destructor waits for those in flight.
template <typename Result>
class OrderedTasks {
 public:
  explicit OrderedTasks(std::function<absl::Status(const Result&)> use)
      : use_(std::move(use)) {}

  // One that `is_small` is not worth a thread, and is made on the caller's.
  absl::Status Add(std::function<absl::StatusOr<Result>()> make,
                   bool is_small = false) {
    running_.push_back(
        std::async(is_small ? std::launch::deferred : std::launch::async,
                   std::move(make)));
    return UseUntil(most_at_once_ - 1);
  }

  absl::Status Finish() { return UseUntil(0); }

 private:
  absl::Status UseUntil(int left) {
    while (std::ssize(running_) > left) {
      const absl::StatusOr<Result> result = running_.front().get();
      running_.pop_front();
      RETURN_IF_ERROR(result.ok() ? use_(*result) : result.status());
    }
    return absl::OkStatus();
  }

  const int most_at_once_ = std::clamp(UsableCores(), 2, 16);
  std::function<absl::Status(const Result&)> use_;
  std::deque<std::future<absl::StatusOr<Result>>> running_;
};

}  // namespace lockstep
