// `step`: one step of a policy job, from a file of rollouts.
#include "absl/strings/numbers.h"
#include "base/text.h"
#include "cli/api_output.h"
#include "data/rollouts/rollout_file.h"
#include "output/metrics_lines.h"

namespace lockstep::cli {
namespace {

absl::StatusOr<Figures> ParseFigures(const std::vector<std::string>& settings) {
  Figures figures;
  for (const std::string& setting : settings) {
    const size_t equals = setting.find('=');
    double value = 0;
    if (equals == std::string::npos ||
        !absl::SimpleAtod(setting.substr(equals + 1), &value)) {
      return InvalidArgument("--figure {} must be NAME=NUMBER.",
                             Excerpt(setting));
    }
    figures[setting.substr(0, equals)] = value;
  }
  RETURN_IF_ERROR(CheckFigures(figures));
  return figures;
}

}  // namespace

absl::Status Step(const ClientArguments& client,
                  const StepArguments& arguments) {
  v1::StepJobRequest request;
  request.set_id(RepairUtf8(client.id));
  request.set_step(arguments.step);
  ASSIGN_OR_RETURN(*request.mutable_figures(), ParseFigures(arguments.figures));
  ASSIGN_OR_RETURN(const Client api, Connect(client));
  absl::StatusOr<Rollouts> rollouts = ReadRolloutFile(arguments.file);
  RETURN_IF_ERROR(AsFailure(rollouts.status()));
  *request.mutable_rollouts() = *std::move(rollouts);
  const absl::StatusOr<v1::StepMetrics> metrics =
      api.StepJob(std::move(request));
  if (absl::IsInvalidArgument(metrics.status()))
    return AsFailure(WithContext(arguments.file, metrics.status()));
  RETURN_IF_ERROR(metrics.status());
  PrintResult(MetricsLine(*metrics));
  return absl::OkStatus();
}

}  // namespace lockstep::cli
