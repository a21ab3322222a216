// `diagnose` and `trace`: why a job is slow.
#include "base/durable_file.h"
#include "base/text.h"
#include "base/units.h"
#include "cli/client.h"
#include "cli/commands.h"
#include "cli/terminal.h"
#include "proto/message_io.h"

namespace lockstep::cli {
namespace {

// More ranks than this are summed up by the busiest and the idlest.
constexpr int kMostRanksShown = 16;

std::string SpeedOf(const v1::Performance& speed) {
  std::string text =
      fmt::format("{:.3g} s a step, {} tokens/s", speed.step_seconds(),
                  FormatCount(speed.tokens_per_second()));
  if (speed.has_mfu()) {
    text += fmt::format(", MFU {:.1f}% of {:.0f} TFLOP/s", 100 * speed.mfu(),
                        speed.peak_flops() / 1e12);
  }
  if (speed.has_bus_bytes_per_second())
    text +=
        fmt::format(", bus {:.3g} GB/s", speed.bus_bytes_per_second() / 1e9);
  if (speed.has_joules_per_token())
    text += fmt::format(", {:.3g} J a token", speed.joules_per_token());
  return text;
}

std::string BreakdownOf(const v1::Performance& speed) {
  using Rank = v1::Performance::Rank;
  std::vector<Rank> ranks(speed.ranks().begin(), speed.ranks().end());
  std::string omitted;
  if (ranks.size() > kMostRanksShown) {
    std::ranges::stable_sort(ranks, {}, &Rank::exposed_communication_seconds);
    ranks.erase(ranks.begin() + kMostRanksShown / 2,
                ranks.end() - kMostRanksShown / 2);
    omitted = "These ranks wait least and most. --json has them all.\n";
  }
  std::vector<std::vector<std::string>> rows = {
      {"RANK", "NODE", "DATA", "FORWARD", "BACKWARD", "COMM", "OPTIMIZER",
       "SAVE", "VALIDATE", "IDLE"}};
  for (const Rank& rank : ranks) {
    auto& row = rows.emplace_back(
        std::vector<std::string>{std::to_string(rank.rank()), rank.node()});
    for (const double seconds :
         {rank.data_wait_seconds(), rank.forward_seconds(),
          rank.backward_seconds(), rank.exposed_communication_seconds(),
          rank.optimizer_seconds(), rank.checkpoint_seconds(),
          rank.validation_seconds(), rank.idle_seconds()})
      row.push_back(
          fmt::format("{:.0f}%", 100 * seconds / speed.step_seconds()));
  }
  return FormatTable(rows) + omitted;
}

std::string Explain(const v1::Diagnosis& diagnosis) {
  std::string text = diagnosis.message() + "\n";
  int number = 0;
  for (const v1::Finding& finding : diagnosis.findings()) {
    const std::string cost =
        finding.cause() == v1::Finding::ROUTER_COLLAPSE
            ? ""
            : fmt::format(": {}{:.0f}% of the step",
                          finding.estimated() ? "about " : "",
                          100 * finding.lost_share());
    text += fmt::format("\n{}. {}{}\n   {}\n   {}\n", ++number, finding.title(),
                        cost, finding.evidence(), finding.advice());
  }
  if (diagnosis.steps() == 0) return Printable(text);
  return Printable(text) + fmt::format("\nThe last {} of attempt {}: {}.\n{}",
                                       Plural(diagnosis.steps(), "step"),
                                       diagnosis.attempt(),
                                       SpeedOf(diagnosis.performance()),
                                       BreakdownOf(diagnosis.performance()));
}

}  // namespace

absl::Status Diagnose(const ClientArguments& arguments) {
  ASSIGN_OR_RETURN(const Endpoint endpoint, arguments.LoadEndpoint());
  ASSIGN_OR_RETURN(const v1::Diagnosis diagnosis,
                   Client(endpoint).DiagnoseJob(arguments.id));
  PrintResult(arguments.json ? ToJson(diagnosis, JsonLayout::kIndented)
                             : Explain(diagnosis));
  return absl::OkStatus();
}

absl::Status Trace(const ClientArguments& client,
                   const TraceArguments& arguments) {
  ASSIGN_OR_RETURN(const Endpoint endpoint, client.LoadEndpoint());
  const Client api(endpoint);
  // First, since the id is about to become a file's name.
  ASSIGN_OR_RETURN(const v1::Job job, api.GetJob(client.id));
  const std::string path =
      arguments.output.empty() ? job.id() + ".trace.json" : arguments.output;
  if (path == "-") return api.TraceJob(job.id(), arguments.steps, PrintResult);
  if (IsFolder(path) || !IsFolder(ParentFolder(AbsolutePath(path)))) {
    return InvalidArgument(
        "--output {} must name a file in a folder that exists.", path);
  }
  if (job.state() == v1::Job::RUNNING)
    PrintRemark(fmt::format("Tracing {}.", Plural(arguments.steps, "step")));
  // No file is made before there is a trace, so an interrupt leaves none.
  std::string text;
  RETURN_IF_ERROR(api.TraceJob(job.id(), arguments.steps,
                               [&](std::string_view piece) { text += piece; }));
  RETURN_IF_ERROR(WriteFileDurably(path, text));
  PrintRemark(
      "Open it at https://ui.perfetto.dev, which reads it in the browser.");
  PrintResult(path + "\n");
  return absl::OkStatus();
}

}  // namespace lockstep::cli
