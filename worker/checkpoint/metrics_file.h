#pragma once

#include <string>

#include "base/file.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

// metrics.jsonl: a line for each step, written as the step ends.
class MetricsFile {
 public:
  // Drops the lines after step `resumed_step`, since those steps run again.
  // With `replace` it is a new file, which an earlier attempt that still runs
  // cannot write to.
  static absl::StatusOr<MetricsFile> Open(const std::string& path,
                                          int resumed_step, bool replace);

  // While the disk is full, lines wait in memory, up to a limit.
  absl::Status Append(const v1::StepMetrics& metrics);

  // Call both before a checkpoint is published, so that none is ahead of this
  // file. Any thread may call Sync.
  absl::Status Flush();
  absl::Status Sync();

 private:
  MetricsFile(std::string path, UniqueFd fd)
      : path_(std::move(path)), fd_(std::move(fd)) {}

  std::string path_;
  UniqueFd fd_;
  std::string unwritten_;
};

}  // namespace lockstep
