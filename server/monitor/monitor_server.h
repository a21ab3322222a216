// The server behind --metrics-listen: its routes, and who may use them.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "server/access/access.h"
#include "server/access/local_users.h"
#include "server/monitor/http_server.h"
#include "server/monitor/monitored.h"

namespace lockstep {

struct MonitorOptions {
  HttpServer::Options http;
  // Borrowed; they must outlive the server.
  std::vector<Monitored*> parts;
  // With these, all but /healthz and /readyz needs a reader's rights.
  std::shared_ptr<Authenticator> access;
  // Without them, a loopback port shows the page only to these. /metrics has
  // no paths or messages, and stays open to a Prometheus that has its own user.
  LocalUsers local_users;
  // Answers every other path, if it is given.
  std::function<HttpResponse(const Caller&, const HttpRequest&)> page;
};

absl::StatusOr<std::unique_ptr<HttpServer>> StartMonitorServer(
    MonitorOptions options);

}  // namespace lockstep
