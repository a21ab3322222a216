// `lockstep doctor`: surveys this machine, tries the coordinator, and reports.
#include <algorithm>
#include <array>

#include "base/json.h"
#include "base/machine.h"
#include "base/text.h"
#include "base/units.h"
#include "cli/client.h"
#include "cli/commands.h"
#include "cli/doctor/checks.h"
#include "cli/doctor/route.h"
#include "cli/terminal.h"

namespace lockstep::cli {
namespace {

using doctor::Check;
using doctor::Verdict;

const char* SpellVerdict(Verdict verdict) {
  constexpr std::array kWords = {"ok", "skipped", "warning", "failed"};
  return kWords.at(static_cast<size_t>(verdict));
}

Check CheckCoordinator(const ClientArguments& client, const HostPort& target,
                       bool expected) {
  const auto result = [](Verdict verdict, std::string found,
                         std::string fix = "") {
    return Check{"coordinator", verdict, std::move(found), std::move(fix)};
  };
  const absl::StatusOr<Endpoint> endpoint = client.LoadEndpoint();
  if (!endpoint.ok())
    return result(Verdict::kFailed, MessageOf(endpoint.status()));
  const absl::Status way =
      doctor::TryToConnect(target, std::chrono::seconds(5));
  if (!way.ok() && expected) return result(Verdict::kFailed, MessageOf(way));
  if (!way.ok()) {
    return result(Verdict::kSkipped,
                  fmt::format("None is named, and none is at {}. `lockstep "
                              "run` needs none.",
                              client.coordinator));
  }
  const auto nodes = Client(*endpoint).ListNodes(/*show_absent=*/false);
  const std::string answers =
      fmt::format("{} answers{}", client.coordinator,
                  endpoint->secure() ? " over TLS" : "");
  if (nodes.ok()) {
    return result(Verdict::kOk,
                  fmt::format("{}, and has {}.", answers,
                              Plural(nodes->nodes_size(), "node")));
  }
  // Of the tokens that it knows, only an agent's may not list nodes.
  if (absl::IsPermissionDenied(nodes.status())) {
    if (endpoint->secure())
      return result(Verdict::kOk, answers + ", and knows this agent's token.");
    if (!expected)
      return result(Verdict::kSkipped, answers + ", but is another user's.");
  }
  if (!absl::IsUnavailable(nodes.status()))
    return result(Verdict::kFailed, answers + ".", MessageOf(nodes.status()));
  return result(
      Verdict::kFailed,
      fmt::format("{} is open, but no coordinator answers there {} TLS.",
                  client.coordinator, endpoint->secure() ? "with" : "without"),
      endpoint->secure()
          ? "Check that it has --credentials, that --ca-file is theirs, and "
            "that they were made for this host name."
          : "If it has --credentials, give --ca-file and --token-file.");
}

std::string ChecksAsJson(const doctor::Checks& checks, bool healthy) {
  nlohmann::ordered_json list = nlohmann::ordered_json::array();
  for (const Check& check : checks) {
    list.push_back({{"name", check.name},
                    {"result", SpellVerdict(check.verdict)},
                    {"found", RepairUtf8(check.found)},
                    {"fix", RepairUtf8(check.fix)}});
  }
  return nlohmann::ordered_json{{"healthy", healthy}, {"checks", list}}.dump(
             2) +
         "\n";
}

std::string ChecksAsTable(const doctor::Checks& checks) {
  std::vector<std::vector<std::string>> rows;
  for (const Check& check : checks) {
    rows.push_back({SpellVerdict(check.verdict), check.name, check.found});
    if (!check.fix.empty()) rows.push_back({"", "", check.fix});
  }
  return FormatTable(rows);
}

}  // namespace

absl::Status Doctor(const ClientArguments& client,
                    const DoctorArguments& arguments) {
  ASSIGN_OR_RETURN(const HostPort target, HostPort::Parse(client.coordinator));
  doctor::Survey survey = doctor::SurveyMachine();
  survey.local_address = target.LocalAddressToward().value_or("");
  if (arguments.device == "cpu") survey.gpus = {};
  doctor::Checks checks = {
      {"machine", Verdict::kOk,
       fmt::format("Lockstep {} on {}, with {} and {}.", LOCKSTEP_VERSION,
                   HostName(), Plural(UsableCores(), "core"),
                   FormatBytes(PhysicalMemoryBytes()))},
      doctor::CheckWorker(survey)};
  for (const doctor::Checks& group :
       {arguments.device == "cpu"
            ? doctor::Checks()
            : doctor::CheckGpus(survey, arguments.device == "cuda"),
        doctor::CheckNetwork(survey), doctor::CheckNcclSettings(survey)})
    checks.insert(checks.end(), group.begin(), group.end());
  checks.push_back(
      CheckCoordinator(client, target, arguments.coordinator_named));

  const auto failed =
      std::ranges::count(checks, Verdict::kFailed, &Check::verdict);
  PrintResult(client.json ? ChecksAsJson(checks, failed == 0)
                          : ChecksAsTable(checks));
  if (failed == 0) return absl::OkStatus();
  return FailedPrecondition("{} failed.", Plural(failed, "check"));
}

}  // namespace lockstep::cli
