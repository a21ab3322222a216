#include "worker/checkpoint/metrics_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <charconv>
#include <cmath>

#include "base/durable_file.h"
#include "base/mapped_file.h"

namespace lockstep {
namespace {

constexpr std::string_view kLineStart = "{\"step\":";
constexpr size_t kMaxUnwrittenBytes = 16 << 20;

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

}  // namespace

absl::StatusOr<MetricsFile> MetricsFile::Open(const std::string& path,
                                              int resumed_step, bool replace) {
  constexpr int kFlags = O_WRONLY | O_CREAT | O_APPEND;
  ASSIGN_OR_RETURN(UniqueFd fd, OpenFile(path, kFlags));
  ASSIGN_OR_RETURN(const MappedFile old, MappedFile::Open(path));
  const size_t kept = BytesThrough(old.bytes(), resumed_step);
  if (replace) {
    RETURN_IF_ERROR(WriteFileDurably(path, old.bytes().substr(0, kept)));
    ASSIGN_OR_RETURN(fd, OpenFile(path, kFlags));
  } else if (ftruncate(fd.get(), static_cast<off_t>(kept)) != 0) {
    return SystemError("shorten", path);
  }
  return MetricsFile(path, std::move(fd));
}

absl::Status MetricsFile::Append(const v1::StepMetrics& metrics) {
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
  if (metrics.has_validation_loss())
    add("validation_loss", Number(metrics.validation_loss()));
  if (metrics.has_loss_scale()) add("loss_scale", Number(metrics.loss_scale()));
  if (metrics.has_skipped()) add("skipped", metrics.skipped());
  unwritten_ += line + "}\n";
  const absl::Status status = Flush();
  return unwritten_.size() > kMaxUnwrittenBytes ? status : absl::OkStatus();
}

absl::Status MetricsFile::Flush() {
  while (!unwritten_.empty()) {
    const ssize_t count =
        write(fd_.get(), unwritten_.data(), unwritten_.size());
    if (count < 0) return SystemError("write", path_);
    unwritten_.erase(0, count);
  }
  return absl::OkStatus();
}

absl::Status MetricsFile::Sync() {
  return fsync(fd_.get()) == 0 ? absl::OkStatus() : SystemError("sync", path_);
}

}  // namespace lockstep
