// What the emulator's models of Hopper's instructions share. Each asynchronous
// operation ends as late as the kernel's waits allow, and until then what it
// will write holds NaN.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lockstep::harness {

// Faults unless the GPU is an sm_90.
void RequireHopper(const char* instruction);

// Where a swizzle over `span_bytes` (0, 32, 64 or 128) puts the byte that would
// lie at `address` in shared memory.
inline uint32_t Swizzled(uint32_t address, uint32_t span_bytes) {
  return span_bytes == 0 ? address
                         : address ^ (address >> 3 & (span_bytes - 16));
}

// As a block starts.
void ForgetBarriers();
void ForgetWarpgroups();

// As each thread exits, and as the last does. They fault if not.
void CheckNoMatmulsPending();
void CheckNoBulkCopiesPending();
void CheckWarpgroupsAgreed();

}  // namespace lockstep::harness
