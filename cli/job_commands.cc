// The commands that talk to a running coordinator.
#include "absl/strings/ascii.h"
#include "base/text.h"
#include "base/units.h"
#include "cli/api_output.h"
#include "cli/progress.h"
#include "cli/terminal.h"
#include "cli/transfer/upload.h"
#include "config/spec_fields.h"
#include "proto/message_io.h"

namespace lockstep::cli {
namespace {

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
  if (!worker.gpu().empty()) text += ", " + worker.gpu();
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

std::string Describe(const v1::Usage& usage) {
  std::string text =
      fmt::format("{}, {:.0f}% of it useful; {:.3g} device-hours",
                  FormatSeconds(usage.running_seconds()),
                  100 * usage.useful_seconds() / usage.running_seconds(),
                  usage.device_seconds() / 3600);
  if (usage.has_cost())
    text += fmt::format(", which cost {:.2f}", usage.cost());
  if (usage.has_energy_joules() && usage.tokens() > 0) {
    text += fmt::format("; {:.3g} kWh, {:.3g} J a token",
                        usage.energy_joules() / 3.6e6,
                        usage.energy_joules() / usage.tokens());
  }
  return text;
}

void AddPairFigures(const v1::Job& job, Rows& rows) {
  const auto add = [&](const char* name, double accuracy, double margin,
                       double chosen, double rejected) {
    rows.push_back(
        {name, fmt::format("accuracy {:.1f}%, margin {:.4f}; log-probability "
                           "{:.2f} chosen, {:.2f} rejected",
                           100 * accuracy, margin, chosen, rejected)});
  };
  if (const v1::StepMetrics& last = job.metrics(); last.has_chosen_logprob())
    add("pairs", last.reward_accuracy(), last.reward_margin(),
        last.chosen_logprob(), last.rejected_logprob());
  if (const v1::StepMetrics& last = job.last_validated();
      last.has_validation_chosen_logprob())
    add("validation pairs", last.validation_reward_accuracy(),
        last.validation_reward_margin(), last.validation_chosen_logprob(),
        last.validation_rejected_logprob());
}

// "8 x NVIDIA H100, 3 free".
std::string GpusOn(const v1::Node& node) {
  std::map<std::string, int> counts;
  for (const v1::Gpu& gpu : node.gpus()) ++counts[gpu.model()];
  std::string text;
  for (const auto& [model, count] : counts)
    text += fmt::format("{} x {}, ", count, model);
  return text.empty() ? "-" : fmt::format("{}{} free", text, node.free_gpus());
}

template <typename Call, typename... Args>
absl::Status Change(const ClientArguments& arguments, Call call,
                    const Args&... more) {
  ASSIGN_OR_RETURN(const Client api, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::Job job, (api.*call)(arguments.id, more...));
  PrintRemark(job.message().empty()
                  ? fmt::format("It is {}.", SpellEnum(job.state()))
                  : job.message());
  return arguments.json ? PrintJson(job) : absl::OkStatus();
}

}  // namespace

absl::Status Submit(const ClientArguments& client, const JobArguments& job,
                    const SubmitArguments& arguments) {
  ASSIGN_OR_RETURN(const JobFile file, JobFile::Read(job.file, job.overrides));
  ASSIGN_OR_RETURN(const Client api, Connect(client));
  v1::CreateJobRequest request;
  request.set_request_id(RepairUtf8(arguments.request_id));
  request.set_validate_only(arguments.validate_only);
  request.set_after(RepairUtf8(arguments.after));
  if (arguments.upload) {
    ASSIGN_OR_RETURN(*request.mutable_uploads(), UploadLocalFiles(api, {file}));
  }
  ASSIGN_OR_RETURN(const v1::Job created, api.CreateJob(file, request));
  for (const std::string& notice : created.notices()) PrintRemark(notice);
  if (arguments.validate_only)
    PrintRemark("The job is valid. It was not queued.");
  if (created.state() == v1::Job::QUEUED)
    PrintRemark("Queued. " + created.message());
  if (client.json) return PrintJson(created);
  if (!arguments.validate_only) PrintResult(created.id() + "\n");
  return absl::OkStatus();
}

absl::Status ListJobs(const ClientArguments& client,
                      const ListArguments& arguments) {
  v1::ListJobsRequest request;
  for (const std::string& name : arguments.states) {
    v1::Job::State state{};
    if (!v1::Job::State_Parse(absl::AsciiStrToUpper(name), &state) ||
        state == v1::Job::STATE_UNSPECIFIED) {
      return InvalidArgument(
          "--state is \"{}\", but must be queued, running, stopping, paused, "
          "succeeded, failed or cancelled.",
          name);
    }
    request.add_states(state);
  }
  request.set_name(RepairUtf8(arguments.name));
  request.set_sweep(RepairUtf8(arguments.sweep));
  request.set_page_size(arguments.page_size);
  request.set_page_token(RepairUtf8(arguments.page_token));
  ASSIGN_OR_RETURN(const Client api, Connect(client));
  ASSIGN_OR_RETURN(const v1::ListJobsResponse response, api.ListJobs(request));
  if (client.json) return PrintJson(response);
  if (!response.next_page_token().empty())
    PrintRemark("For the next page, add --page-token " +
                response.next_page_token());
  Rows rows = {{"ID", "NAME", "STATE", "STEP", "LOSS", "WORKERS", "OWNER",
                "TIME", "BEST VALIDATION"}};
  for (const v1::Job& job : response.jobs()) {
    rows.push_back(
        {job.id(), job.name(), SpellEnum(job.state()), StepOf(job), LossOf(job),
         std::to_string(job.workers_size()), OrDash(job.owner()),
         job.attempt() > 0 ? FormatSeconds(job.usage().running_seconds()) : "-",
         BestOf(job)});
  }
  return PrintTable(rows);
}

absl::Status ListNodes(const ClientArguments& arguments, bool all) {
  ASSIGN_OR_RETURN(const Client api, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::ListNodesResponse response, api.ListNodes(all));
  if (arguments.json) return PrintJson(response);
  Rows rows = {{"NAME", "ADDRESS", "SLOTS", "FREE", "MEMORY", "STATE", "GPUS"}};
  // In a cluster of CPUs, having no GPU is not worth a remark.
  const bool any_gpus =
      std::ranges::any_of(response.nodes(), &v1::Node::gpus_size);
  std::string remarks;
  for (const v1::Node& node : response.nodes()) {
    rows.push_back({node.name(), node.address(),
                    std::to_string(node.cpu_slots()),
                    std::to_string(node.free_cpu_slots()),
                    FormatBytes(node.memory_bytes()), SpellEnum(node.state()),
                    GpusOn(node)});
    for (const std::string& remark :
         {node.message(), any_gpus ? node.gpu_problem() : ""}) {
      if (!remark.empty())
        remarks +=
            fmt::format("\n{}: {}", OneLine(node.name()), OneLine(remark));
    }
  }
  PrintResult(FormatTable(rows));
  if (!remarks.empty()) PrintResult(remarks + "\n");
  return absl::OkStatus();
}

absl::Status Drain(const ClientArguments& arguments, bool undo) {
  ASSIGN_OR_RETURN(const Client api, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::Node node, api.DrainNode(arguments.id, undo));
  PrintRemark(fmt::format("{} is {}.", node.name(), SpellEnum(node.state())));
  return arguments.json ? PrintJson(node) : absl::OkStatus();
}

absl::Status ShowStatus(const ClientArguments& arguments) {
  ASSIGN_OR_RETURN(const Client api, Connect(arguments));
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
  if (job.best_step() > 0) rows.push_back({"best", BestOf(job)});
  AddPairFigures(job, rows);
  if (!job.owner().empty()) rows.push_back({"owner", job.owner()});
  if (!job.sweep().empty()) rows.push_back({"sweep", job.sweep()});
  if (job.has_metrics())
    rows.push_back(
        {"tokens/s", FormatCount(job.metrics().tokens_per_second())});
  if (job.checkpoint_step() > 0)
    rows.push_back(
        {"checkpoint", fmt::format("step {}", job.checkpoint_step())});
  if (job.usage().running_seconds() > 0)
    rows.push_back({"ran for", Describe(job.usage())});
  if (job.attempt() > 1) {
    rows.push_back(
        {"attempt", fmt::format("{}, with {} after a failure", job.attempt(),
                                Plural(job.restarts(), "restart"))});
  }
  for (const v1::Failure& failure : job.failures()) {
    rows.push_back({"failure", fmt::format("attempt {}, after step {}: {}",
                                           failure.attempt(), failure.step(),
                                           failure.message())});
  }
  for (const std::string& notice : job.notices())
    rows.push_back({"notice", notice});
  rows.push_back({"output", job.spec().output_dir()});
  if (!job.model_dir().empty()) rows.push_back({"model", job.model_dir()});
  for (const v1::Worker& worker : job.workers())
    rows.push_back({fmt::format("rank {}", worker.rank()), Describe(worker)});
  return PrintTable(rows);
}

absl::Status Watch(const ClientArguments& arguments) {
  ASSIGN_OR_RETURN(const Client api, Connect(arguments));
  ASSIGN_OR_RETURN(
      const v1::Job job,
      FollowJob(api, arguments.id, arguments.after_cursor, arguments.json));
  return StatusOfEnded(job);
}

absl::Status ShowLogs(const ClientArguments& arguments, bool follow) {
  ASSIGN_OR_RETURN(const Client api, Connect(arguments));
  return api.ReadLogs(
      arguments.id, arguments.after_cursor, follow,
      [&](const v1::LogLine& line) {
        PrintResult(arguments.json ? ToJson(line, JsonLayout::kOneLine)
                                   : fmt::format("[rank {}] {}\n", line.rank(),
                                                 Printable(line.text())));
      });
}

absl::Status Pause(const ClientArguments& arguments) {
  return Change(arguments, &Client::PauseJob);
}

absl::Status Resume(const ClientArguments& arguments) {
  return Change(arguments, &Client::ResumeJob);
}

absl::Status Move(const ClientArguments& arguments, const std::string& node) {
  return Change(arguments, &Client::MoveJob, RepairUtf8(node));
}

absl::Status Delete(const ClientArguments& arguments) {
  ASSIGN_OR_RETURN(const Client api, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::Job job, api.GetJob(arguments.id));
  ASSIGN_OR_RETURN(const auto response, api.DeleteJob(arguments.id));
  PrintRemark(job.in_storage() ? "Deleted. Its output and uploads go too, once "
                                 "no other job needs them."
                               : "Deleted. Its output folder stays.");
  return arguments.json ? PrintJson(response) : absl::OkStatus();
}

}  // namespace lockstep::cli
