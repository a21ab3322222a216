// Placing buffers so that those that are never needed together share memory.
#pragma once

#include <cstdint>
#include <span>

namespace lockstep {

struct PhasedBlock {
  int64_t bytes = 0;
  unsigned phases = 0;  // A bit for each phase that needs its values.
  int64_t offset = 0;
};

// Sets the offsets, so that no two blocks with a phase in common overlap, and
// returns the bytes that they span. Each offset is a sum of blocks' sizes.
int64_t PlaceByPhases(std::span<PhasedBlock> blocks);

}  // namespace lockstep
