#include "worker/storage/metrics/metrics_file.h"

#include <algorithm>
#include <charconv>

#include "base/durable_file.h"
#include "worker/storage/metrics/tensorboard_events.h"

namespace lockstep {
namespace {

// The length of the whole lines at the start that are for steps up to `step`.
size_t BytesThrough(std::string_view text, int step) {
  size_t kept = 0;
  for (size_t end = text.find('\n'); end != std::string_view::npos;
       end = text.find('\n', kept)) {
    const std::string_view line = text.substr(kept, end - kept);
    int found = 0;
    if (line.starts_with(kMetricsLineStart))
      std::from_chars(line.data() + kMetricsLineStart.size(),
                      line.data() + line.size(), found);
    if (found > step) break;
    kept = end + 1;
  }
  return kept;
}

// `lines` is empty, or ends a line.
size_t StartOfLastLine(std::string_view lines) {
  return lines.size() < 2 ? 0 : lines.rfind('\n', lines.size() - 2) + 1;
}

}  // namespace

absl::StatusOr<MetricsFile> MetricsFile::Open(const OutputFolder& folder,
                                              int resumed_step,
                                              int branch_step) {
  const std::string path = MetricsPath(folder.path());
  const Buckets::Guard guard = [&folder] { return folder.CheckCurrent(); };
  std::string kept;
  if (PathExists(path)) {
    ASSIGN_OR_RETURN(kept, ReadFile(path, kMaxLogBytes));
    kept.resize(BytesThrough(kept, resumed_step));
    // A new file, which an earlier attempt that still runs cannot write to.
    if (folder.taken_over() && !IsBucketPath(path))
      RETURN_IF_ERROR(WriteFileDurably(path, kept));
  }
  ASSIGN_OR_RETURN(AppendLog lines, AppendLog::Open(path, kept.size(), guard));
  ASSIGN_OR_RETURN(AppendLog events,
                   OpenEventFile(folder.TensorBoardFolder(), folder.attempt(),
                                 resumed_step, guard));
  MetricsFile file(std::move(lines), std::move(events));
  file.was_complete_ =
      std::ranges::count(kept, '\n') >= resumed_step - branch_step;
  file.guard_ = guard;
  file.branch_step_ = branch_step;
  if (!file.was_complete_) file.known_from_step_ = resumed_step + 1;
  MetricsDigest& digest = file.digest_ = MetricsDigest::Of(kept);
  digest.validations.RemoveThrough(folder.other_validation_through_step());
  if (digest.first && digest.first->step() != branch_step + 1)
    digest.first.reset();
  if (digest.last && digest.last->step() != resumed_step) digest.last.reset();
  return file;
}

absl::Status MetricsFile::Append(const v1::StepMetrics& metrics) {
  if (metrics.step() == branch_step_ + 1) digest_.first = metrics;
  digest_.last = metrics;
  if (metrics.has_validation_loss())
    digest_.validations.Add(metrics.step(), metrics.validation_loss());
  RETURN_IF_ERROR(lines_.Append(MetricsLine(metrics)));
  return events_.Append(EventRecordOf(metrics));
}

absl::Status MetricsFile::AddValidation(const v1::StepMetrics& validation) {
  v1::StepMetrics& last = *digest_.last;
  last.MergeFrom(validation);
  digest_.validations.Add(last.step(), last.validation_loss());
  ASSIGN_OR_RETURN(std::string text, ReadFile(path(), kMaxLogBytes));
  text.resize(StartOfLastLine(text));
  text += MetricsLine(last);
  RETURN_IF_ERROR(IsBucketPath(path())
                      ? InBucket(&Buckets::WriteGuarded, path(), text, guard_)
                      : WriteFileDurably(path(), text));
  ASSIGN_OR_RETURN(lines_, AppendLog::Open(path(), text.size(), guard_));
  return events_.Append(ValidationRecordOf(last));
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
