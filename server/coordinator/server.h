#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/network.h"
#include "server/access/credentials.h"
#include "server/access/local_users.h"
#include "server/access/policy_file.h"
#include "server/cluster/policy.h"
#include "server/monitor/http_server.h"
#include "server/monitor/monitored.h"
#include "server/tracking/mlflow_settings.h"

namespace lockstep {

// A coordinator that serves its API until it is destroyed.
class CoordinatorServer : public Monitored {
 public:
  struct Options {
    HostPort listen;        // Port 0 takes any free port.
    std::string state_dir;  // "" keeps the state in memory.
    Policy policy;
    // With these it speaks TLS, and every call needs a token.
    std::optional<Credentials> credentials;
    // Without them, a loopback port serves only these.
    LocalUsers local_users;
    // Where policy.users was read from. It needs credentials.
    std::optional<PolicyFile> policy_file;
    std::optional<MlflowSettings> mlflow;
  };

  static absl::StatusOr<std::unique_ptr<CoordinatorServer>> Start(
      const Options& options);

  virtual const HostPort& address() const = 0;

  // The read-only page and its JSON.
  virtual HttpResponse ServePage(const Caller& caller,
                                 const HttpRequest& request) = 0;

  // As MlflowTracker::Flush.
  virtual absl::Status FlushTracking() = 0;

  virtual void Stop() = 0;
  // Waits for Stop, or for a failure to write the state, which it returns.
  virtual absl::Status AwaitEnd() = 0;
};

}  // namespace lockstep
