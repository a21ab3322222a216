#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "comm/communicator.h"

namespace lockstep {

struct GlooOptions {
  int rank = 0;
  int size = 1;
  // This machine's address or name, as the other ranks reach it.
  std::string address = "127.0.0.1";
  // All-reduce by halving and doubling, in place of a ring.
  bool tree = false;
  // Long enough for one rank to wait while another loads or exports a model.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
};

// For devices whose memory is the host's. It returns once all ranks have
// connected over TCP; a job of one rank opens no socket.
absl::StatusOr<std::unique_ptr<Communicator>> ConnectGloo(
    const GlooOptions& options, Rendezvous& rendezvous);

}  // namespace lockstep
