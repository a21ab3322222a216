#include "server/monitor/monitor_server.h"

#include <arpa/inet.h>

#include "absl/strings/ascii.h"
#include "base/logging.h"

namespace lockstep {
namespace {

constexpr std::chrono::seconds kProbePatience(30);

// Never by asking a resolver, which is what a rebinding site controls.
bool NamesLoopback(const std::string& header, const HostPort& listen) {
  const absl::StatusOr<HostPort> with_port = HostPort::Parse(header);
  const std::string host =
      absl::AsciiStrToLower(with_port.ok() ? with_port->host : header);
  in_addr number{};
  return host == "localhost" || host == "::1" || host == "[::1]" ||
         host == absl::AsciiStrToLower(listen.host) ||
         (host.starts_with("127.") &&
          inet_pton(AF_INET, host.c_str(), &number) == 1);
}

class Router {
 public:
  explicit Router(MonitorOptions options)
      : options_(std::move(options)),
        is_local_(!options_.access && options_.http.listen.IsLoopback()) {}

  HttpResponse operator()(const HttpRequest& request) const {
    if (request.path == "/healthz" || request.path == "/readyz")
      return Probe(/*ready=*/request.path == "/readyz");
    if (is_local_ && !NamesLoopback(request.host, options_.http.listen)) {
      return {403,
              "Without tokens this server answers only to a loopback name, "
              "such as localhost.\n"};
    }
    const std::optional<Caller> caller =
        options_.access ? options_.access->Identify(request.token) : Caller();
    if (!caller)
      return {401, "Send a reader's token, as a bearer token or a password.\n"};
    if (caller->role == Role::kAgent)
      return {403, "That is an agent's token. Send a reader's.\n"};
    if (request.path == "/metrics") return Scrape();
    if (!options_.page)
      return {404, "This server has /metrics, /healthz and /readyz.\n"};
    if (is_local_ && !options_.local_users.IncludesPeerOf(request.socket))
      return {403, options_.local_users.Refusal() + "\n"};
    return options_.page(*caller, request);
  }

 private:
  HttpResponse Probe(bool ready) const {
    for (Monitored* part : options_.parts) {
      absl::Status status = part->CheckLive(kProbePatience);
      if (ready) status.Update(part->CheckReady());
      if (!status.ok()) return {503, MessageOf(status) + "\n"};
    }
    return {200, "ok\n"};
  }

  HttpResponse Scrape() const {
    MetricSet metrics;
    metrics.Add("build_info", "Always 1.", {{"version", LOCKSTEP_VERSION}}, 1);
    for (Monitored* part : options_.parts) part->Collect(metrics);
    return {200, metrics.Serialize(),
            "text/plain; version=0.0.4; charset=utf-8"};
  }

  MonitorOptions options_;
  bool is_local_;  // On loopback, without tokens.
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> StartMonitorServer(
    MonitorOptions options) {
  HttpServer::Options http = options.http;
  auto server = HttpServer::Start(std::move(http), Router(std::move(options)));
  if (!server.ok()) return WithContext("--metrics-listen", server.status());
  LogInfo("Serving metrics on {}", (*server)->url());
  return server;
}

}  // namespace lockstep
