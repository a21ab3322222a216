#include "worker/storage/metrics/metrics_file.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/durable_file.h"
#include "proto/message_io.h"
#include "worker/storage/metrics/tensorboard_events.h"

namespace lockstep {
namespace {

constexpr std::string_view kLineStart = "{\"step\":";

// The length of the whole lines at the start that are for steps up to `step`.
size_t BytesThrough(std::string_view text, int step) {
  size_t kept = 0;
  for (size_t end = text.find('\n'); end != std::string_view::npos;
       end = text.find('\n', kept)) {
    const std::string_view line = text.substr(kept, end - kept);
    int found = 0;
    if (line.starts_with(kLineStart))
      std::from_chars(line.data() + kLineStart.size(),
                      line.data() + line.size(), found);
    if (found > step) break;
    kept = end + 1;
  }
  return kept;
}

// JSON has no NaN or infinity.
std::string Number(double value) {
  return std::isfinite(value) ? fmt::format("{}", value) : "null";
}

// `lines` is empty, or ends a line.
size_t StartOfLastLine(std::string_view lines) {
  return lines.size() < 2 ? 0 : lines.rfind('\n', lines.size() - 2) + 1;
}

std::optional<v1::StepMetrics> ParseLine(std::string_view text, int step) {
  v1::StepMetrics metrics;
  if (!FromJson(std::string(text.substr(0, text.find('\n'))), metrics).ok() ||
      metrics.step() != step)
    return std::nullopt;
  return metrics;
}

std::string LineOf(const v1::StepMetrics& metrics) {
  std::string line = fmt::format("{}{}", kLineStart, metrics.step());
  const auto add = [&](std::string_view key, const auto& value) {
    line += fmt::format(",\"{}\":{}", key, value);
  };
  add("loss", Number(metrics.loss()));
  add("grad_norm",
      metrics.has_grad_norm() ? Number(metrics.grad_norm()) : "null");
  add("learning_rate", Number(metrics.learning_rate()));
  add("tokens", metrics.tokens());
  add("workers", metrics.workers());
  add("step_seconds", Number(metrics.step_seconds()));
  add("tokens_per_second", Number(metrics.tokens_per_second()));
  add("exposed_communication_seconds",
      Number(metrics.exposed_communication_seconds()));
  add("data_wait_seconds", Number(metrics.data_wait_seconds()));
  add("checkpoint_seconds", Number(metrics.checkpoint_seconds()));
  add("validation_seconds", Number(metrics.validation_seconds()));
  add("forward_seconds", Number(metrics.forward_seconds()));
  add("backward_seconds", Number(metrics.backward_seconds()));
  add("optimizer_seconds", Number(metrics.optimizer_seconds()));
  add("communication_seconds", Number(metrics.communication_seconds()));
  add("communication_bytes", Number(metrics.communication_bytes()));
  if (metrics.has_validation_loss())
    add("validation_loss", Number(metrics.validation_loss()));
  if (metrics.has_reward_margin()) {
    add("reward_margin", Number(metrics.reward_margin()));
    add("reward_accuracy", Number(metrics.reward_accuracy()));
  }
  if (metrics.has_validation_reward_accuracy())
    add("validation_reward_accuracy",
        Number(metrics.validation_reward_accuracy()));
  if (metrics.has_loss_scale()) add("loss_scale", Number(metrics.loss_scale()));
  if (metrics.has_skipped()) add("skipped", metrics.skipped());
  return line + "}\n";
}

}  // namespace

absl::StatusOr<MetricsFile> MetricsFile::Open(const OutputFolder& folder,
                                              int resumed_step) {
  const std::string path = folder.MetricsPath();
  std::string kept;
  if (PathExists(path)) {
    ASSIGN_OR_RETURN(kept, ReadFile(path, kMaxLogBytes));
    kept.resize(BytesThrough(kept, resumed_step));
    // A new file, which an earlier attempt that still runs cannot write to.
    if (folder.taken_over()) RETURN_IF_ERROR(WriteFileDurably(path, kept));
  }
  ASSIGN_OR_RETURN(AppendLog lines, AppendLog::Open(path, kept.size()));
  ASSIGN_OR_RETURN(AppendLog events,
                   OpenEventFile(folder.TensorBoardFolder(), folder.attempt(),
                                 resumed_step));
  MetricsFile file(std::move(lines), std::move(events));
  file.was_complete_ = std::ranges::count(kept, '\n') >= resumed_step;
  if (resumed_step == 0) return file;
  file.first_ = ParseLine(kept, 1);
  file.last_ = ParseLine(kept.substr(StartOfLastLine(kept)), resumed_step);
  return file;
}

absl::Status MetricsFile::Append(const v1::StepMetrics& metrics) {
  if (metrics.step() == 1) first_ = metrics;
  last_ = metrics;
  RETURN_IF_ERROR(lines_.Append(LineOf(metrics)));
  return events_.Append(EventRecordOf(metrics));
}

absl::Status MetricsFile::AddValidation(const v1::StepMetrics& validation) {
  last_->MergeFrom(validation);
  ASSIGN_OR_RETURN(std::string text, ReadFile(path(), kMaxLogBytes));
  text.resize(StartOfLastLine(text));
  text += LineOf(*last_);
  RETURN_IF_ERROR(WriteFileDurably(path(), text));
  ASSIGN_OR_RETURN(lines_, AppendLog::Open(path(), text.size()));
  return events_.Append(
      ValidationRecordOf(last_->step(), validation.validation_loss()));
}

absl::Status MetricsFile::Flush() {
  RETURN_IF_ERROR(lines_.Flush());
  return events_.Flush();
}

absl::Status MetricsFile::Sync() {
  RETURN_IF_ERROR(lines_.Sync());
  return events_.Sync();
}

}  // namespace lockstep
