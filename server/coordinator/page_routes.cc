#include "server/coordinator/page_routes.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/json.h"
#include "base/text.h"
#include "config/spec_fields.h"
#include "proto/message_io.h"
#include "server/coordinator/job_api.h"
#include "server/monitor/page_files.h"

namespace lockstep {
namespace {

constexpr size_t kMaxJobsOnPage = 500;

template <typename Message>
absl::StatusOr<std::string> JsonOf(const absl::StatusOr<Message>& message) {
  RETURN_IF_ERROR(message.status());
  return ToJson(*message, JsonLayout::kOneLine);
}

absl::StatusOr<std::string> JobsJson(Coordinator& coordinator) {
  ASSIGN_OR_RETURN(const JobApi::Overview overview,
                   JobApi(coordinator).Survey(kMaxJobsOnPage));
  std::string jobs;
  for (const v1::Job& job : overview.jobs)
    jobs += (jobs.empty() ? "" : ",") + ToJson(job, JsonLayout::kOneLine);
  return fmt::format(R"({{"total":{},"jobs":[{}]}})", overview.total, jobs);
}

absl::StatusOr<int64_t> CursorOf(const HttpRequest& request) {
  int64_t cursor = 0;
  if (request.query.contains("after_cursor") &&
      !absl::SimpleAtoi(request.query.at("after_cursor"), &cursor))
    return InvalidArgument("after_cursor must be an earlier reply's cursor.");
  return cursor;
}

absl::StatusOr<std::string> LogsJson(Coordinator& coordinator,
                                     const std::string& id,
                                     const HttpRequest& request) {
  ASSIGN_OR_RETURN(int64_t cursor, CursorOf(request));
  Json lines = Json::array();
  v1::LogLine line;
  for (bool last = false;
       !last && std::ssize(lines) < kSeriesLimit[kLogLines];) {
    ASSIGN_OR_RETURN(
        const Coordinator::Page page,
        coordinator.ReadHistory(id, kLogLines, /*follow=*/false, cursor, {}));
    last = page.last;
    for (const std::string& entry : page.entries) {
      if (line.ParseFromString(entry))
        lines.push_back(
            {{"rank", line.rank()}, {"text", Printable(line.text())}});
    }
  }
  return Json{{"cursor", cursor}, {"lines", std::move(lines)}}.dump();
}

// By key, as a job file spells them.
absl::StatusOr<std::string> SettingsJson(const absl::StatusOr<v1::Job>& job) {
  RETURN_IF_ERROR(job.status());
  return Json(Flatten(job->spec(), "")).dump();
}

// Only what the curves need, since there can be ten thousand steps.
absl::StatusOr<std::string> StepsJson(Coordinator& coordinator,
                                      const std::string& id,
                                      const HttpRequest& request) {
  ASSIGN_OR_RETURN(int64_t cursor, CursorOf(request));
  Json steps = Json::array();
  v1::JobEvent event;
  for (bool last = false; !last && std::ssize(steps) < kSeriesLimit[kEvents];) {
    ASSIGN_OR_RETURN(
        const Coordinator::Page page,
        coordinator.ReadHistory(id, kEvents, /*follow=*/false, cursor, {}));
    last = page.last;
    for (const std::string& entry : page.entries) {
      if (!event.ParseFromString(entry) || !event.has_step()) continue;
      const v1::StepMetrics& step = event.step();
      steps.push_back({{"step", step.step()},
                       {"loss", step.loss()},
                       {"learning_rate", step.learning_rate()},
                       {"tokens_per_second", step.tokens_per_second()},
                       {"step_seconds", step.step_seconds()}});
      if (step.has_grad_norm()) steps.back()["grad_norm"] = step.grad_norm();
      if (step.has_validation_loss())
        steps.back()["validation_loss"] = step.validation_loss();
    }
  }
  return Json{{"cursor", cursor}, {"steps", std::move(steps)}}.dump();
}

absl::StatusOr<std::string> ApiJson(Coordinator& coordinator,
                                    const HttpRequest& request) {
  if (request.path == "/api/jobs") return JobsJson(coordinator);
  if (request.path == "/api/nodes")
    return JsonOf(JobApi(coordinator).ListNodes(/*show_absent=*/true));
  if (request.path.starts_with("/api/jobs/")) {
    const std::vector<std::string> parts =
        absl::StrSplit(request.path, absl::MaxSplits('/', 4));
    const std::string& id = parts[3];
    if (parts.size() == 4) return JsonOf(JobApi(coordinator).GetJob(id));
    if (parts[4] == "diagnosis")
      return JsonOf(JobApi(coordinator).DiagnoseJob(id));
    if (parts[4] == "settings")
      return SettingsJson(JobApi(coordinator).GetJob(id));
    if (parts[4] == "logs") return LogsJson(coordinator, id, request);
    if (parts[4] == "steps") return StepsJson(coordinator, id, request);
  }
  return absl::NotFoundError("There is no such page. Start at /.");
}

int HttpStatusOf(const absl::Status& status) {
  if (absl::IsInvalidArgument(status)) return 400;
  if (absl::IsNotFound(status)) return 404;
  return absl::IsUnavailable(status) ? 503 : 500;
}

}  // namespace

HttpResponse ServePage(Coordinator& coordinator, const HttpRequest& request) {
  if (auto file = FindPageFile(request.path)) return *std::move(file);
  absl::StatusOr<std::string> json = ApiJson(coordinator, request);
  if (json.ok()) return {200, *std::move(json), "application/json"};
  return {HttpStatusOf(json.status()),
          Json{{"error", RepairUtf8(MessageOf(json.status()))}}.dump(),
          "application/json"};
}

}  // namespace lockstep
