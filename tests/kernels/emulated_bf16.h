#pragma once

#include "kernels/cpu/tile_kernel.h"

namespace lockstep {

// The AVX-512 BF16 kernel's own source, on SIMDe's software model of the
// instructions, so that any machine tests its packing, tiling and edges.
cpu::TileKernel EmulatedBf16TileKernel();

}  // namespace lockstep
