#include "server/coordinator/page_routes.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/json.h"
#include "base/text.h"
#include "config/spec_fields.h"
#include "output/step_figures.h"
#include "proto/message_io.h"
#include "server/coordinator/job_api.h"
#include "server/coordinator/redaction.h"
#include "server/monitor/page_files.h"

namespace lockstep {
namespace {

constexpr size_t kMaxJobsOnPage = 500;

template <typename Message>
absl::StatusOr<std::string> JsonOf(const absl::StatusOr<Message>& message) {
  RETURN_IF_ERROR(message.status());
  return ToJson(*message, JsonLayout::kOneLine);
}

absl::StatusOr<std::string> JobsJson(Coordinator& coordinator,
                                     const Caller& caller) {
  ASSIGN_OR_RETURN(JobApi::Overview overview,
                   JobApi(coordinator).Survey(kMaxJobsOnPage));
  std::string jobs;
  for (v1::Job& job : overview.jobs) {
    RedactFor(caller, job);
    jobs += (jobs.empty() ? "" : ",") + ToJson(job, JsonLayout::kOneLine);
  }
  return fmt::format(R"({{"total":{},"jobs":[{}]}})", overview.total, jobs);
}

// {"cursor": ..., NAME: [...]}, with what `add` makes of each stored entry.
absl::StatusOr<std::string> HistoryJson(
    Coordinator& coordinator, const std::string& id, const HttpRequest& request,
    Series series, const char* name,
    const std::function<void(const std::string& entry, Json& items)>& add) {
  int64_t cursor = 0;
  if (request.query.contains("after_cursor") &&
      !absl::SimpleAtoi(request.query.at("after_cursor"), &cursor))
    return InvalidArgument("after_cursor must be an earlier reply's cursor.");
  Json items = Json::array();
  for (bool last = false; !last && std::ssize(items) < kSeriesLimit[series];) {
    ASSIGN_OR_RETURN(
        const Coordinator::Page page,
        coordinator.ReadHistory(id, series, /*follow=*/false, cursor, {}));
    last = page.last;
    for (const std::string& entry : page.entries) add(entry, items);
  }
  return Json{{"cursor", cursor}, {name, std::move(items)}}.dump();
}

void AddLogLine(const std::string& entry, Json& lines) {
  if (v1::LogLine line; line.ParseFromString(entry))
    lines.push_back({{"rank", line.rank()}, {"text", Printable(line.text())}});
}

// Only what the curves need, since there can be ten thousand steps.
void AddCurvePoint(const std::string& entry, Json& steps) {
  v1::JobEvent event;
  if (!event.ParseFromString(entry) || !event.has_step()) return;
  const v1::StepMetrics& step = event.step();
  steps.push_back({{"step", step.step()},
                   {"loss", step.loss()},
                   {"learning_rate", step.learning_rate()},
                   {"tokens_per_second", step.tokens_per_second()},
                   {"step_seconds", step.step_seconds()}});
  if (step.has_grad_norm()) steps.back()["grad_norm"] = step.grad_norm();
  if (step.has_validation_loss())
    steps.back()["validation_loss"] = step.validation_loss();
  for (const std::string prefix : {"", kValidationPrefix}) {
    for (const StepFigure& figure : FiguresOf(step, prefix))
      steps.back()[prefix + figure.name] = figure.value;
  }
}

// By key, as a job file spells them.
absl::StatusOr<std::string> SettingsJson(const absl::StatusOr<v1::Job>& job) {
  RETURN_IF_ERROR(job.status());
  return Json(Flatten(job->spec(), "")).dump();
}

absl::StatusOr<std::string> ApiJson(Coordinator& coordinator,
                                    const Caller& caller,
                                    const HttpRequest& request) {
  const JobApi api(coordinator);
  if (request.path == "/api/jobs") return JobsJson(coordinator, caller);
  if (request.path == "/api/nodes")
    return JsonOf(RedactedFor(caller, api.ListNodes(/*show_absent=*/true)));
  if (request.path.starts_with("/api/jobs/")) {
    const std::vector<std::string> parts =
        absl::StrSplit(request.path, absl::MaxSplits('/', 4));
    const std::string& id = parts[3];
    if (parts.size() == 4) return JsonOf(RedactedFor(caller, api.GetJob(id)));
    if (parts[4] == "diagnosis") return JsonOf(api.DiagnoseJob(id));
    if (parts[4] == "settings") return SettingsJson(api.GetJob(id));
    if (parts[4] == "logs") {
      ASSIGN_OR_RETURN(const v1::Job job, api.GetJob(id));
      RETURN_IF_ERROR(caller.CheckOwns(id, job.owner(), "read the logs of"));
      return HistoryJson(coordinator, id, request, kLogLines, "lines",
                         AddLogLine);
    }
    if (parts[4] == "steps")
      return HistoryJson(coordinator, id, request, kEvents, "steps",
                         AddCurvePoint);
  }
  return absl::NotFoundError("There is no such page. Start at /.");
}

int HttpStatusOf(const absl::Status& status) {
  if (absl::IsInvalidArgument(status)) return 400;
  if (absl::IsPermissionDenied(status)) return 403;
  if (absl::IsNotFound(status)) return 404;
  return absl::IsUnavailable(status) ? 503 : 500;
}

}  // namespace

HttpResponse ServePage(Coordinator& coordinator, const Caller& caller,
                       const HttpRequest& request) {
  if (auto file = FindPageFile(request.path)) return *std::move(file);
  absl::StatusOr<std::string> json = ApiJson(coordinator, caller, request);
  if (json.ok()) return {200, *std::move(json), "application/json"};
  return {HttpStatusOf(json.status()),
          Json{{"error", RepairUtf8(MessageOf(json.status()))}}.dump(),
          "application/json"};
}

}  // namespace lockstep
