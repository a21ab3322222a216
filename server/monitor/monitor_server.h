// The server behind --metrics-listen: its routes, and who may use them.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "server/access/access.h"
#include "server/monitor/http_server.h"
#include "server/monitor/monitored.h"

namespace lockstep {

struct MonitorOptions {
  HttpServer::Options http;
  // Borrowed; they must outlive the server.
  std::vector<Monitored*> parts;
  // With these, all but /healthz and /readyz needs a reader's rights.
  std::shared_ptr<Authenticator> access;
  // Answers every other path, if it is given.
  HttpServer::Handler page;
};

absl::StatusOr<std::unique_ptr<HttpServer>> StartMonitorServer(
    MonitorOptions options);

}  // namespace lockstep
