#pragma once

#include "comm/communicator.h"

namespace lockstep {

// Refuses a gang that spans machines while a rank listens on loopback, where
// the others would never reach it. Every rank calls it, and rank 0 gives the
// verdict.
absl::Status CheckGangAddresses(const GangOptions& options,
                                bool listens_on_loopback,
                                Rendezvous& rendezvous);

}  // namespace lockstep
