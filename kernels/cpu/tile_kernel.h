// The innermost loop of a matmul: a tile of sums kept in registers.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/cpu/lookahead.h"

namespace lockstep::cpu {

// The unit that a kernel multiplies: one FP32 value, or two BF16 values that
// are adjacent in the summed dimension, the earlier in the low half.
using Cell = uint32_t;

// c[r][j] = (accumulate ? c[r][j] : 0) + sum over k of a(r, k) · b[k][j], where
// a(r, k) is a[r * a_row_stride + k * a_depth_stride]. Either the depth stride
// is 1, or the rows are interleaved: the strides are 1 and strip_rows.
struct Tile {
  const Cell* a;  // Readable for a whole strip, even if `rows` is less.
  int64_t a_row_stride;
  int64_t a_depth_stride;
  const Cell* b;  // [depth, panel_width]
  int64_t depth;  // In cells.
  float* c;
  int64_t c_stride;
  int rows;  // At most strip_rows.
  int cols;  // At most panel_width.
  bool accumulate;
  Lookahead* ahead;
};

struct TileKernel {
  int values_per_cell;
  int strip_rows;
  int panel_width;  // A multiple of 8 and of the vectors' lanes; divides 64.
  // A tile's depth is a multiple of this. If it is above 1, the kernel loads
  // that many cells of A at once, so a_depth_stride must be 1.
  int depth_unit;
  // The deepest strip that stays in the L1 cache while panels stream past.
  int max_depth;
  void (*multiply)(const Tile& tile);

  // The cells that hold so many values of the summed dimension, padded.
  int64_t DepthOf(int64_t values) const {
    return RoundUp(CeilDiv(values, values_per_cell), depth_unit);
  }
};

// FP32 arithmetic, on the best instruction set that is allowed.
TileKernel FloatTileKernel();

// AVX-512 BF16's dot products; none where the processor lacks them.
std::optional<TileKernel> NativeBf16TileKernel();

// AMX's tile products; none where the processor or the system lacks them.
std::optional<TileKernel> AmxTileKernel();

}  // namespace lockstep::cpu
