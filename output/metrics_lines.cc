#include "output/metrics_lines.h"

#include <cmath>

#include "base/file.h"
#include "base/json.h"
#include "output/output_layout.h"
#include "output/output_record.h"
#include "output/step_figures.h"
#include "proto/message_io.h"

namespace lockstep {
namespace {

std::optional<v1::StepMetrics> ParseMetricsLine(std::string_view line) {
  v1::StepMetrics metrics;
  if (!FromJson(std::string(line), metrics).ok() || metrics.step() < 1)
    return std::nullopt;
  return metrics;
}

absl::StatusOr<std::string> ReadMetricsText(const std::string& output_dir) {
  constexpr int64_t kMaxBytes = int64_t{16} << 30;
  if (!PathExists(MetricsPath(output_dir))) return std::string();
  return ReadFile(MetricsPath(output_dir), kMaxBytes);
}

// JSON has no NaN or infinity.
std::string Number(double value) {
  return std::isfinite(value) ? fmt::format("{}", value) : "null";
}

std::string NamedNumbers(
    const google::protobuf::Map<std::string, double>& numbers) {
  return Json(std::map<std::string, double>(numbers.begin(), numbers.end()))
      .dump();
}

}  // namespace

std::string MetricsLine(const v1::StepMetrics& metrics) {
  std::string line = fmt::format("{}{}", kMetricsLineStart, metrics.step());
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
  if (!metrics.validation_losses().empty())
    add("validation_losses", NamedNumbers(metrics.validation_losses()));
  if (metrics.has_initial_validation_loss())
    add("initial_validation_loss", Number(metrics.initial_validation_loss()));
  if (!metrics.validation_data().empty())
    add("validation_data", Json(metrics.validation_data()).dump());
  if (metrics.has_input_tokens()) add("input_tokens", metrics.input_tokens());
  if (metrics.has_pair_tokens()) add("pair_tokens", metrics.pair_tokens());
  for (const std::string prefix : {"", kValidationPrefix}) {
    for (const StepFigure& figure : FiguresOf(metrics, prefix))
      add(prefix + figure.name, Number(figure.value));
  }
  if (metrics.has_rollouts()) {
    add("rollouts", metrics.rollouts());
    add("figures", NamedNumbers(metrics.figures()));
    add("publish_seconds", Number(metrics.publish_seconds()));
    add("weights_dir", Json(metrics.weights_dir()).dump());
  }
  if (metrics.has_loss_scale()) add("loss_scale", Number(metrics.loss_scale()));
  if (metrics.has_skipped()) add("skipped", metrics.skipped());
  return line + "}\n";
}

std::string MetricsPath(const std::string& output_dir) {
  return JoinPath(output_dir, kMetricsName);
}

MetricsDigest MetricsDigest::Of(std::string_view text) {
  MetricsDigest digest;
  std::string_view line;
  for (size_t end = text.find('\n'); end != std::string_view::npos;
       end = text.find('\n')) {
    const bool is_first = line.data() == nullptr;
    line = text.substr(0, end);
    text.remove_prefix(end + 1);
    if (is_first) digest.first = ParseMetricsLine(line);
    if (line.find("\"validation_loss\"") == std::string_view::npos) continue;
    const auto step = ParseMetricsLine(line);
    // A policy step's own figures may have that name.
    if (!step || step->has_rollouts()) continue;
    digest.last_validated = step;
    digest.validations.Add(step->step(), step->has_validation_loss()
                                             ? step->validation_loss()
                                             : std::nan(""));
  }
  digest.last = ParseMetricsLine(line);
  return digest;
}

absl::StatusOr<MetricsDigest> MetricsDigest::Read(
    const std::string& output_dir) {
  ASSIGN_OR_RETURN(const std::string text, ReadMetricsText(output_dir));
  MetricsDigest digest = Of(text);
  if (const auto record = ReadOutputRecord(output_dir).value_or(std::nullopt))
    digest.validations.RemoveThrough(record->other_validation_through_step());
  return digest;
}

absl::StatusOr<v1::Usage> ReadUsage(const std::string& output_dir) {
  ASSIGN_OR_RETURN(const std::string text, ReadMetricsText(output_dir));
  v1::Usage usage;
  for (size_t begin = 0, end = 0;
       (end = text.find('\n', begin)) != std::string::npos; begin = end + 1) {
    const auto step =
        ParseMetricsLine(std::string_view(text).substr(begin, end - begin));
    if (!step || step->skipped()) continue;
    usage.set_tokens(usage.tokens() + step->tokens());
    usage.set_useful_seconds(usage.useful_seconds() + step->step_seconds() -
                             step->checkpoint_seconds());
  }
  return usage;
}

}  // namespace lockstep
