// How a daemon or `lockstep run` is watched, from its flags and variables.
#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "cli/commands.h"
#include "server/cluster/price_list.h"
#include "server/monitor/monitor_server.h"
#include "server/tracking/mlflow_settings.h"

namespace lockstep::cli {

absl::StatusOr<PriceList> PricesOf(const MonitorArguments& monitor);

// The variable may be meant for other programs, so a bad one stops nothing.
std::optional<MlflowSettings> FindMlflow(void (*warn)(std::string_view));

absl::StatusOr<MonitorOptions> MonitorOptionsOf(
    const MonitorArguments& arguments);

// Null if the options have no address.
absl::StatusOr<std::unique_ptr<HttpServer>> ServeMonitor(
    MonitorOptions options, std::vector<Monitored*> parts);

}  // namespace lockstep::cli
