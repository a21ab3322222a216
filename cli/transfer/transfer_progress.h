#pragma once

#include <cstdint>
#include <string>

#include "base/stopwatch.h"

namespace lockstep::cli {

// One line that is redrawn on a terminal, and a line now and then elsewhere.
class TransferProgress {
 public:
  // `activity` is such as "Uploading models/qwen".
  TransferProgress(std::string activity, int64_t total_bytes,
                   int64_t done_bytes = 0);
  TransferProgress(const TransferProgress&) = delete;
  ~TransferProgress();

  void Add(int64_t bytes);

 private:
  const std::string activity_;
  const int64_t total_bytes_;
  const int64_t first_bytes_;
  int64_t done_bytes_;
  const Stopwatch since_start_;
  Stopwatch since_shown_;
};

}  // namespace lockstep::cli
