// Who has used the cluster, and who has changed what.
#include <google/protobuf/util/time_util.h>

#include "base/units.h"
#include "cli/api_output.h"

namespace lockstep::cli {

absl::Status ShowUsage(const ClientArguments& arguments) {
  ASSIGN_OR_RETURN(const Client api, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::ListUsageResponse response, api.ListUsage());
  if (arguments.json) return PrintJson(response);
  Rows rows = {{"USER", "DEVICE-HOURS", "RECENT", "TOKENS", "KWH", "COST"}};
  for (const v1::UserUsage& user : response.users()) {
    const v1::Usage& usage = user.usage();
    rows.push_back(
        {OrDash(user.user()),
         fmt::format("{:.3f}", usage.device_seconds() / 3600),
         fmt::format("{:.3f}", user.recent_device_seconds() / 3600),
         FormatCount(usage.tokens()),
         usage.has_energy_joules()
             ? fmt::format("{:.3f}", usage.energy_joules() / 3.6e6)
             : "-",
         usage.has_cost() ? fmt::format("{:.2f}", usage.cost()) : "-"});
  }
  return PrintTable(rows);
}

absl::Status ShowChanges(const ClientArguments& arguments) {
  ASSIGN_OR_RETURN(const Client api, Connect(arguments));
  Rows rows = {{"TIME", "USER", "ACTION", "SUBJECT"}};
  for (int64_t cursor = arguments.after_cursor;;) {
    ASSIGN_OR_RETURN(v1::ListChangesResponse page, api.ListChanges(cursor));
    if (page.changes().empty()) break;
    for (v1::Change& change : *page.mutable_changes()) {
      cursor = change.cursor();
      if (arguments.json) {
        PrintResult(ToJson(change, JsonLayout::kOneLine));
        continue;
      }
      change.mutable_time()->clear_nanos();
      rows.push_back({google::protobuf::util::TimeUtil::ToString(change.time()),
                      OrDash(change.user()), change.action(),
                      change.subject()});
    }
  }
  return arguments.json ? absl::OkStatus() : PrintTable(rows);
}

}  // namespace lockstep::cli
