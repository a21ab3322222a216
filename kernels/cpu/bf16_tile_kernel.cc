#include "kernels/cpu/tile_kernel.h"

#ifdef __x86_64__
#include <immintrin.h>

#define BF16_TARGET __attribute__((target("avx512f,avx512bw,avx512bf16")))
#include "kernels/cpu/bf16_tile_kernel-inl.h"
#endif

namespace lockstep::cpu {

std::optional<TileKernel> NativeBf16TileKernel() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bf16")) return kBf16TileKernel;
#endif
  return std::nullopt;
}

}  // namespace lockstep::cpu
