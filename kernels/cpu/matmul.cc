// Matrix products in blocks. A task owns a block of the output and walks the
// depth in fixed steps, so each sum has one order however the blocks are cut.
// At each step a packed block of B stays in the L2 cache while strips of
// kTileRows rows of A, in L1, sweep across it.
#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/pack.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kMaxBlockRows = 1056;
constexpr int64_t kMaxBlockCols = 256;
constexpr int64_t kRowsPackedAtOnce = 8 * kTileRows;

int64_t DepthOf(const MatMul& op) {
  return op.transpose_a ? op.a.rows : op.a.cols;
}

// The product that gives one block of the output.
MatMul Restrict(MatMul op, Range rows, Range cols) {
  op.a = op.transpose_a ? op.a.Cols(rows) : op.a.Rows(rows);
  op.b = op.transpose_b ? op.b.Rows(cols) : op.b.Cols(cols);
  op.bias = op.bias.Cols(cols);
  op.out = op.out.Rows(rows).Cols(cols);
  return op;
}

Panels PackB(const MatMul& op, Range depth, const TileKernel& kernel,
             ScratchBuffer& buffer) {
  Panels panels(kernel.values_per_cell, kernel.panel_width,
                CeilDiv(depth.size(), kernel.values_per_cell));
  panels.data =
      buffer.Get<Cell>(CeilDiv(op.out.cols, panels.width) * panels.stride);
  if (op.transpose_b) {
    PackTransposed(op.b.Cols(depth), panels);
  } else {
    PackColumns(op.b.Rows(depth), panels);
  }
  return panels;
}

// Strips of kTileRows rows. Tiles broadcast single cells of A, so either order
// serves and A is never transposed.
struct Strips {
  const Cell* data;
  int64_t stride;
  int64_t row_stride;
  int64_t depth_stride;
};

Strips PackA(const MatMul& op, Range rows, Range depth, int values_per_cell,
             ScratchBuffer& buffer) {
  auto* cells = buffer.Get<Cell>(kRowsPackedAtOnce * kPackedRowStride);
  if (!op.transpose_a) {
    PackRows(op.a.Rows(rows).Cols(depth), values_per_cell, cells);
    return {cells, kTileRows * kPackedRowStride, kPackedRowStride, 1};
  }
  Panels panels(values_per_cell, kTileRows,
                CeilDiv(depth.size(), values_per_cell));
  panels.data = cells;
  PackColumns(op.a.Rows(depth).Cols(rows), panels);
  return {cells, panels.stride, 1, kTileRows};
}

// Inlined, or GCC sees a function with no effect and drops the call.
[[gnu::always_inline]] inline void PrefetchTile(const Tile& tile) {
  for (int64_t r = 0; r < tile.rows; ++r) {
    for (int j = 0; j < tile.cols; j += 16)
      __builtin_prefetch(tile.c + r * tile.c_stride + j, 1);
  }
}

// `tile` has its A, depth and mode set. `sums` is the strip's part of the
// output.
void SweepStrip(Tile tile, const Panels& b, const Tensor& sums,
                const TileKernel& kernel) {
  tile.b = b.data;
  tile.c_stride = sums.stride;
  tile.rows = static_cast<int>(sums.rows);
  for (int64_t col = 0; col < sums.cols; col += b.width, tile.b += b.stride) {
    tile.c = sums.As<float>() + col;
    tile.cols = static_cast<int>(std::min(b.width, sums.cols - col));
    PrefetchTile(tile);
    kernel.multiply(tile);
  }
}

// How many blocks to cut the output into, each way.
struct Grid {
  int64_t rows;
  int64_t cols;
};

// The cut that ends soonest. A smaller block spends more of its time packing,
// but blocks that do not divide among the threads leave some idle.
Grid ChooseGrid(const Tensor& out, int64_t panel_width, int threads) {
  constexpr int64_t kPackCost = 12;  // Of one cell, in multiply-adds.
  const Grid least{CeilDiv(out.rows, kMaxBlockRows),
                   CeilDiv(out.cols, kMaxBlockCols)};
  Grid best = least;
  int64_t best_cost = INT64_MAX;
  for (int64_t rows = least.rows; rows < least.rows + threads; ++rows) {
    for (int64_t cols = least.cols; cols < least.cols + threads; ++cols) {
      const int64_t height = RoundUp(CeilDiv(out.rows, rows), kTileRows);
      const int64_t width = RoundUp(CeilDiv(out.cols, cols), panel_width);
      const int64_t cost = CeilDiv(rows * cols, threads) *
                           (height * width + kPackCost * (height + width));
      if (cost < best_cost) {
        best = {rows, cols};
        best_cost = cost;
      }
    }
  }
  return best;
}

// Part `index` of [0, total), with its ends on multiples of `unit`.
Range AlignedPart(int64_t total, int64_t unit, int64_t parts, int64_t index) {
  const Range units = EvenPart(CeilDiv(total, unit), parts, index);
  return {std::min(total, units.begin * unit),
          std::min(total, units.end * unit)};
}

}  // namespace

void MultiplyOnThisThread(const MatMul& op, const TileKernel& kernel,
                          ThreadScratch& scratch) {
  const int64_t values = kernel.values_per_cell;
  const int64_t steps = CeilDiv(DepthOf(op), kMaxDepth * values);
  // A narrow output is rounded once, so until then its sums are kept aside.
  const bool narrow = op.out.dtype != DType::kF32;
  Tensor sums = op.out;
  if (narrow) {
    sums.dtype = DType::kF32;
    // After a single step each strip is stored at once, and they can share.
    sums.stride = RoundUp(sums.cols, 16) + 16;
    sums.data = scratch.sums.Get<std::byte>(
        (steps == 1 ? kTileRows : sums.rows) * sums.stride * 4);
  }
  for (int64_t step = 0; step < steps; ++step) {
    const Range depth = AlignedPart(DepthOf(op), 16 * values, steps, step);
    const Panels b = PackB(op, depth, kernel, scratch.packed_b);
    for (int64_t first = 0; first < op.out.rows; first += kRowsPackedAtOnce) {
      const int64_t end = std::min(op.out.rows, first + kRowsPackedAtOnce);
      const Strips a = PackA(op, {first, end}, depth, kernel.values_per_cell,
                             scratch.packed_a);
      Tile tile{.a = a.data,
                .a_row_stride = a.row_stride,
                .a_depth_stride = a.depth_stride,
                .depth = CeilDiv(depth.size(), values),
                .accumulate = op.accumulate || step > 0};
      for (int64_t row = first; row < end;
           row += kTileRows, tile.a += a.stride) {
        const Range rows{row, std::min(end, row + kTileRows)};
        const Tensor strip =
            sums.Rows(narrow && steps == 1 ? Range{0, rows.size()} : rows);
        SweepStrip(tile, b, strip, kernel);
        if (step + 1 == steps && (narrow || op.bias.present())) {
          ConvertOnThisThread(strip, op.bias, op.out.Rows(rows));
        }
      }
    }
  }
}

void Run(const MatMul& op, Context& context) {
  const TileKernel& kernel = context.KernelFor(op.a.dtype);
  const Grid grid = ChooseGrid(op.out, kernel.panel_width, context.threads());
  context.ForEachTask(
      grid.rows * grid.cols, [&](int64_t task, ThreadScratch& scratch) {
        const Range rows =
            AlignedPart(op.out.rows, kTileRows, grid.rows, task / grid.cols);
        const Range cols = AlignedPart(op.out.cols, kernel.panel_width,
                                       grid.cols, task % grid.cols);
        if (rows.size() > 0 && cols.size() > 0) {
          MultiplyOnThisThread(Restrict(op, rows, cols), kernel, scratch);
        }
      });
}

}  // namespace lockstep::cpu
