// The lines of metrics.jsonl.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/status.h"
#include "lockstep/v1/job.pb.h"
#include "output/validation_history.h"

namespace lockstep {

inline constexpr std::string_view kMetricsLineStart = "{\"step\":";

std::string MetricsPath(const std::string& output_dir);

// With its line end.
std::string MetricsLine(const v1::StepMetrics& metrics);

// Each is absent if the file has no sound line for it.
struct MetricsDigest {
  // Of the whole lines in `text`. It parses only those that it needs.
  static MetricsDigest Of(std::string_view text);
  // Empty if there is no such file. Its validations are only those on the data
  // that the folder's job was last validated on.
  static absl::StatusOr<MetricsDigest> Read(const std::string& output_dir);

  std::optional<v1::StepMetrics> first;
  std::optional<v1::StepMetrics> last;
  std::optional<v1::StepMetrics> last_validated;
  ValidationHistory validations;
};

// The tokens and useful seconds of the file's steps, as a coordinator counts
// them. Empty if there is no such file.
absl::StatusOr<v1::Usage> ReadUsage(const std::string& output_dir);

}  // namespace lockstep
