#pragma once

#include <optional>

#include "output/metrics_lines.h"
#include "worker/storage/metrics/append_log.h"
#include "worker/storage/output_folder.h"

namespace lockstep {

// metrics.jsonl and its twin for TensorBoard: a line and an event for each
// step, written as the step ends.
class MetricsFile {
 public:
  // Drops the steps after `resumed_step`, since they run again. A branch's file
  // starts after `branch_step`. It borrows the folder.
  static absl::StatusOr<MetricsFile> Open(const OutputFolder& folder,
                                          int resumed_step,
                                          int branch_step = 0);

  // While the disk is full, steps wait in memory, up to a limit.
  absl::Status Append(const v1::StepMetrics& metrics);
  // Adds a validation to the last step's line.
  absl::Status AddValidation(const v1::StepMetrics& validation);

  // Of all attempts. Absent if the file does not have that step.
  const std::optional<v1::StepMetrics>& first_step() const {
    return digest_.first;
  }
  const std::optional<v1::StepMetrics>& last_step() const {
    return digest_.last;
  }
  const ValidationHistory& validations() const { return digest_.validations; }
  // Lines before this step may have been lost.
  int known_from_step() const { return known_from_step_; }

  // Whether it has a line for each step so far.
  bool IsComplete() const { return was_complete_ && lines_.IsIntact(); }
  const std::string& path() const { return lines_.path(); }

  // Call both before a checkpoint is published, so that none is ahead of these
  // files. Any thread may call Sync.
  absl::Status Flush();
  absl::Status Sync();

 private:
  MetricsFile(AppendLog lines, AppendLog events)
      : lines_(std::move(lines)), events_(std::move(events)) {}

  AppendLog lines_;
  AppendLog events_;
  Buckets::Guard guard_;
  bool was_complete_ = true;  // When it was opened.
  int branch_step_ = 0;
  int known_from_step_ = 0;
  MetricsDigest digest_;
};

}  // namespace lockstep
