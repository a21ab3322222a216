#pragma once

#include <string>

#include "base/file.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

// metrics.jsonl: a line for each step, written as the step ends.
class MetricsFile {
 public:
  // Drops the lines after step `resumed_step`, since those steps run again.
  static absl::StatusOr<MetricsFile> Open(const std::string& path,
                                          int resumed_step);

  absl::Status Append(const v1::StepMetrics& metrics);

  // Call before a checkpoint is published, so that none is ahead of this file.
  absl::Status Sync();

 private:
  MetricsFile(std::string path, UniqueFd fd)
      : path_(std::move(path)), fd_(std::move(fd)) {}

  std::string path_;
  UniqueFd fd_;
};

}  // namespace lockstep
