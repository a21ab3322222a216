// Hopper's layouts as CUTLASS's own host code computes them, for a square BF16
// tile with the 128-byte swizzle.
#pragma once

#include <cstdint>

namespace lockstep::cutlass_layouts {

inline constexpr int kSide = 128;

// In elements, after the swizzle.
int OffsetInTile(int row, int col);

// The descriptor of the operand that starts at (row, col), in a tile at address
// 0. Its rows are the matmul's M or N in the first, and its K in the second.
uint64_t KMajorDescriptor(int row, int col);
uint64_t MnMajorDescriptor(int row, int col);
// The same for 64 columns, as a transposed A has.
uint64_t NarrowMnMajorDescriptor(int row, int col);

// The same for the matmul's tiles, which have 128 bytes of K. `pair` counts
// those two at a time. Its A is every other run of 8 rows, from the `half`-th.
uint64_t InterleavedDescriptor(int half, int pair);
uint64_t Fp8Descriptor(int pair);
uint64_t ShallowMnMajorDescriptor(int k);
// In bytes, after the swizzle.
int OffsetInFp8Tile(int row, int col);
int OffsetInShallowTile(int k, int col);

struct Place {
  int row;
  int col;
};

// Of a thread's i-th sum in 64 x 128, and of its i-th element of an A in
// registers.
Place PlaceOfSum(int thread, int i);
Place PlaceInLeftOperand(int thread, int i);

}  // namespace lockstep::cutlass_layouts
