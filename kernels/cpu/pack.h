// Copies blocks of a product's operands into the cells and the order that a
// tile kernel reads. "Depth" is the summed dimension.
#pragma once

#include "kernels/cpu/tile_kernel.h"
#include "kernels/tensor.h"

namespace lockstep::cpu {

// The deepest block, in cells.
inline constexpr int64_t kMaxDepth = 256;

// One cache line more than the deepest row, so that rows share no cache set.
inline constexpr int64_t kPackedRowStride = kMaxDepth + 16;

// A block as a run of [depth, width] panels. Cells past the block's last row or
// column hold anything: the sums that they feed are never stored.
struct Panels {
  Panels(int cell_values, int64_t panel_width, int64_t depth)
      : values_per_cell(cell_values),
        width(panel_width),
        // Packing writes whole vectors, and transposes four cells at a time.
        stride(RoundUp(RoundUp(depth, 4) * width + 8, 16)) {}

  int values_per_cell;
  int64_t width;
  int64_t stride;  // Cells from one panel to the next.
  Cell* data = nullptr;
};

// From [rows, depth] to rows of cells, kPackedRowStride apart.
void PackRows(const Tensor& source, int values_per_cell, Cell* out);

// From [depth, columns] to panels.
void PackColumns(const Tensor& source, const Panels& panels);

// From [columns, depth] to panels whose width is a multiple of 4.
void PackTransposed(const Tensor& source, const Panels& panels);

}  // namespace lockstep::cpu
