#pragma once

#include <span>

#include "worker/engine/trainer.h"

namespace lockstep {

// Every rank calls this, to compare checksums of their weights, which pass
// through `staging`.
// Errors: if they differ, INTERNAL on each rank that is outvoted, and
// UNAVAILABLE on the rest. With no majority no rank can be blamed.
absl::Status CheckReplicas(Trainer& trainer, int rank, int step,
                           std::span<std::byte> staging);

}  // namespace lockstep
