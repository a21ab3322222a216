#pragma once

#include <memory>

#include "comm/communicator.h"

namespace lockstep {

// For devices whose memory is the host's. It returns once all ranks have
// connected over TCP; a job of one rank opens no socket.
absl::StatusOr<std::unique_ptr<Communicator>> ConnectGloo(
    const GangOptions& options, Rendezvous& rendezvous);

// How many collectives this process has entered. In a gang that stands still,
// the rank with the fewest is the one that the others wait for.
int64_t GlooCollectivesEntered();

}  // namespace lockstep
