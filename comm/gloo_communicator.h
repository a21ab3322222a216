#pragma once

#include <memory>

#include "comm/communicator.h"

namespace lockstep {

// For devices whose memory is the host's. It returns once all ranks have
// connected over TCP; a job of one rank opens no socket.
absl::StatusOr<std::unique_ptr<Communicator>> ConnectGloo(
    const GangOptions& options, Rendezvous& rendezvous);

}  // namespace lockstep
