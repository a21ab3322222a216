#include "cli/monitoring.h"

#include "base/secrets.h"

namespace lockstep::cli {

absl::StatusOr<PriceList> PricesOf(const MonitorArguments& monitor) {
  absl::StatusOr<PriceList> prices = PriceList::Parse(monitor.prices);
  RETURN_IF_ERROR(WithContext("--device-hour-price", prices.status()));
  return prices;
}

std::optional<MlflowSettings> FindMlflow(void (*warn)(std::string_view)) {
  const auto settings = MlflowSettings::FromEnvironment();
  if (!settings.ok()) warn(MessageOf(settings.status()));
  return settings.value_or(std::nullopt);
}

absl::StatusOr<MonitorOptions> MonitorOptionsOf(
    const MonitorArguments& arguments) {
  MonitorOptions options;
  if (!arguments.listen.empty()) {
    const absl::StatusOr<HostPort> listen = HostPort::Parse(arguments.listen);
    RETURN_IF_ERROR(WithContext("--metrics-listen", listen.status()));
    options.http.listen = *listen;
  }
  if (arguments.token_file.empty()) return options;
  ASSIGN_OR_RETURN(const std::vector<std::string> tokens,
                   ReadTokens(arguments.token_file));
  const auto access = std::make_shared<AccessList>();
  for (const std::string& token : tokens)
    access->Add({.role = Role::kReader}, token);
  options.access = access;
  return options;
}

absl::StatusOr<std::unique_ptr<HttpServer>> ServeMonitor(
    MonitorOptions options, std::vector<Monitored*> parts) {
  if (options.http.listen.host.empty()) return nullptr;
  options.parts = std::move(parts);
  return StartMonitorServer(std::move(options));
}

}  // namespace lockstep::cli
