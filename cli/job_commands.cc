// The commands that talk to a running coordinator.
#include "base/units.h"
#include "cli/commands.h"
#include "cli/progress.h"
#include "cli/terminal.h"
#include "config/spec_fields.h"
#include "proto/message_io.h"

namespace lockstep::cli {
namespace {

using Rows = std::vector<std::vector<std::string>>;

absl::Status PrintJson(const google::protobuf::Message& message) {
  PrintResult(ToJson(message, JsonLayout::kIndented));
  return absl::OkStatus();
}

absl::Status PrintTable(const Rows& rows) {
  PrintResult(FormatTable(rows));
  return absl::OkStatus();
}

std::string StepOf(const v1::Job& job) {
  return fmt::format(
      "{}/{}", job.step(),
      job.total_steps() > 0 ? std::to_string(job.total_steps()) : "?");
}

std::string LossOf(const v1::Job& job) {
  return job.has_metrics() ? fmt::format("{:.4f}", job.metrics().loss()) : "-";
}

std::string Describe(const v1::Worker& worker) {
  std::string text = "on " + worker.node();
  if (worker.pid() != 0) text += fmt::format(", process {}", worker.pid());
  if (!worker.has_metrics()) return text;
  const v1::StepMetrics& step = worker.metrics();
  return text + fmt::format(
                    "; step {} took {:.3f}s, waiting {:.3f}s for other workers "
                    "and {:.3f}s for data",
                    step.step(), step.step_seconds(),
                    step.exposed_communication_seconds(),
                    step.data_wait_seconds());
}

}  // namespace

absl::Status Submit(const ClientArguments& client, const JobArguments& job) {
  ASSIGN_OR_RETURN(const JobFile file, JobFile::Read(job.file, job.overrides));
  ASSIGN_OR_RETURN(const Client api, Client::Open(client.coordinator));
  ASSIGN_OR_RETURN(const v1::Job created, api.CreateJob(file));
  if (created.state() == v1::Job::QUEUED)
    PrintRemark("Queued. " + created.message());
  if (client.json) return PrintJson(created);
  PrintResult(created.id() + "\n");
  return absl::OkStatus();
}

absl::Status ListJobs(const ClientArguments& arguments) {
  ASSIGN_OR_RETURN(const Client api, Client::Open(arguments.coordinator));
  ASSIGN_OR_RETURN(const v1::ListJobsResponse response, api.ListJobs());
  if (arguments.json) return PrintJson(response);
  Rows rows = {{"ID", "NAME", "STATE", "STEP", "LOSS", "WORKERS"}};
  for (const v1::Job& job : response.jobs()) {
    rows.push_back({job.id(), job.name(), SpellEnum(job.state()), StepOf(job),
                    LossOf(job), std::to_string(job.workers_size())});
  }
  return PrintTable(rows);
}

absl::Status ListNodes(const ClientArguments& arguments) {
  ASSIGN_OR_RETURN(const Client api, Client::Open(arguments.coordinator));
  ASSIGN_OR_RETURN(const v1::ListNodesResponse response, api.ListNodes());
  if (arguments.json) return PrintJson(response);
  Rows rows = {{"NAME", "ADDRESS", "SLOTS", "FREE", "MEMORY"}};
  for (const v1::Node& node : response.nodes()) {
    rows.push_back({node.name(), node.address(),
                    std::to_string(node.cpu_slots()),
                    std::to_string(node.free_cpu_slots()),
                    FormatBytes(node.memory_bytes())});
  }
  return PrintTable(rows);
}

absl::Status ShowStatus(const ClientArguments& arguments) {
  ASSIGN_OR_RETURN(const Client api, Client::Open(arguments.coordinator));
  ASSIGN_OR_RETURN(const v1::Job job, api.GetJob(arguments.id));
  if (arguments.json) return PrintJson(job);
  Rows rows = {
      {"job", fmt::format("{} ({})", job.id(), job.name())},
      {"state", SpellEnum(job.state()) +
                    (job.message().empty() ? "" : ": " + job.message())},
      {"step", StepOf(job)},
      {"loss", LossOf(job)}};
  if (job.has_validation_loss())
    rows.push_back(
        {"validation", fmt::format("{:.4f}", job.validation_loss())});
  if (job.has_metrics())
    rows.push_back(
        {"tokens/s", FormatCount(job.metrics().tokens_per_second())});
  rows.push_back({"output", job.spec().output_dir()});
  if (!job.model_dir().empty()) rows.push_back({"model", job.model_dir()});
  for (const v1::Worker& worker : job.workers())
    rows.push_back({fmt::format("rank {}", worker.rank()), Describe(worker)});
  return PrintTable(rows);
}

absl::Status Watch(const ClientArguments& arguments) {
  ASSIGN_OR_RETURN(const Client api, Client::Open(arguments.coordinator));
  ASSIGN_OR_RETURN(const v1::Job job,
                   FollowJob(api, arguments.id, arguments.json));
  return StatusOfEnded(job);
}

absl::Status Wait(const ClientArguments& arguments) {
  ASSIGN_OR_RETURN(const Client api, Client::Open(arguments.coordinator));
  ASSIGN_OR_RETURN(const v1::Job job,
                   api.WatchJob(arguments.id, [](const v1::JobEvent&) {}));
  if (arguments.json) RETURN_IF_ERROR(PrintJson(job));
  return StatusOfEnded(job);
}

absl::Status ShowLogs(const ClientArguments& arguments, bool follow) {
  ASSIGN_OR_RETURN(const Client api, Client::Open(arguments.coordinator));
  return api.ReadLogs(arguments.id, follow, [&](const v1::LogLine& line) {
    PrintResult(arguments.json ? ToJson(line, JsonLayout::kOneLine)
                               : fmt::format("[rank {}] {}\n", line.rank(),
                                             Printable(line.text())));
  });
}

absl::Status Cancel(const ClientArguments& arguments) {
  ASSIGN_OR_RETURN(const Client api, Client::Open(arguments.coordinator));
  ASSIGN_OR_RETURN(const v1::Job job, api.CancelJob(arguments.id));
  PrintRemark(job.message());
  return arguments.json ? PrintJson(job) : absl::OkStatus();
}

}  // namespace lockstep::cli
