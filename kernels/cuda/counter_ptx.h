// Counters in global memory, the only way in which a kernel's blocks meet. As
// with ptx.h, any compiler but nvcc sees only the declarations, which the
// tests' emulator defines.
#pragma once

#include "kernels/cuda/ptx.h"

namespace lockstep::cuda {

// Adds 1, and returns what it held before. It hands out work, and must never
// decide the order of a sum.
LOCKSTEP_PTX uint32_t FetchAndIncrement(uint32_t* counter);

// These let blocks take turns. Whoever has waited for a count sees what its
// publisher wrote before. Wait only for a block that is known to be running.
LOCKSTEP_PTX void WaitForCount(const uint32_t* counter, uint32_t count);
LOCKSTEP_PTX void PublishCount(uint32_t* counter, uint32_t count);

#ifdef __CUDACC__

LOCKSTEP_PTX uint32_t FetchAndIncrement(uint32_t* counter) {
  uint32_t before;
  asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], 1;"
               : "=r"(before)
               : "l"(counter)
               : "memory");
  return before;
}

LOCKSTEP_PTX void WaitForCount(const uint32_t* counter, uint32_t count) {
  uint32_t seen;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                 : "=r"(seen)
                 : "l"(counter)
                 : "memory");
  } while (seen != count);
}

LOCKSTEP_PTX void PublishCount(uint32_t* counter, uint32_t count) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;"
               :
               : "l"(counter), "r"(count)
               : "memory");
}

#endif  // __CUDACC__

}  // namespace lockstep::cuda
