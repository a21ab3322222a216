// The innermost loop of a matrix product: a tile of sums kept in registers.
#pragma once

#include <cstdint>
#include <optional>

#include "base/dtype.h"

namespace lockstep::cpu {

// The unit that a kernel multiplies: one FP32 value, or two BF16 values that
// are adjacent in the summed dimension, the earlier in the low half.
using Cell = uint32_t;

inline constexpr int kTileRows = 6;

// c[r][j] = (accumulate ? c[r][j] : 0) + sum over k of a(r, k) · b[k][j], where
// a(r, k) is a[r * a_row_stride + k * a_depth_stride].
struct Tile {
  const Cell* a;  // Readable for all kTileRows rows, even if `rows` is less.
  int64_t a_row_stride;
  int64_t a_depth_stride;
  const Cell* b;  // [depth, panel_width]
  int64_t depth;  // In cells.
  float* c;
  int64_t c_stride;
  int rows;  // At most kTileRows.
  int cols;  // At most panel_width.
  bool accumulate;
};

struct TileKernel {
  int values_per_cell;
  int panel_width;  // A multiple of 8.
  void (*multiply)(const Tile& tile);
};

// FP32 arithmetic, on the best instruction set that is allowed.
TileKernel FloatTileKernel();

// AVX-512 BF16's dot products; none where the processor lacks them.
std::optional<TileKernel> NativeBf16TileKernel();

}  // namespace lockstep::cpu
