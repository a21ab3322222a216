#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "base/status.h"
#include "proto/endpoint.h"
#include "server/access/local_users.h"
#include "server/agent/gpus.h"
#include "server/monitor/monitored.h"

namespace lockstep {

// Offers this machine's devices to a coordinator, and runs the workers that it
// is sent. Workers go on while the coordinator is away, and the agent
// reconnects. Threading: any thread may call any method.
// Destroying it kills any workers that remain.
class Agent : public Monitored {
 public:
  struct Options {
    Endpoint coordinator;
    // Read again for each connection, so that a new token needs no restart.
    std::string token_file;
    // Whose coordinator it works for, on loopback without tokens. Anyone can
    // take the port while the real one is down.
    LocalUsers local_users;
    std::string name;
    std::string advertise_address;
    int cpu_slots = 1;
    GpuInventory gpus;
    // It joins only once this is OK. UNAVAILABLE is waited out, and any other
    // error ends the agent.
    std::function<absl::Status()> check_gpus = [] { return absl::OkStatus(); };
    // How long a worker may take to finish its step and save.
    std::chrono::seconds stop_grace{300};
    // Whether what workers write is copied to our own log.
    bool logs_output = false;
  };

  static std::unique_ptr<Agent> Start(Options options);

  // Waits for the coordinator's first answer, which may be a refusal.
  virtual absl::Status AwaitAttached() = 0;

  // Takes no more work, and has its workers save and exit, or else kills them.
  virtual void Leave(bool at_once) = 0;

  // Waits until it has left, or has been refused.
  virtual absl::Status AwaitEnd() = 0;
};

}  // namespace lockstep
