// A matmul's blocks, for ops that share out those of several matmuls at once.
#pragma once

#include "kernels/cpu/context.h"
#include "kernels/ops/layers.h"

namespace lockstep::cpu {

// How many blocks to cut an output into, each way.
struct BlockGrid {
  int64_t size() const { return rows * cols; }

  // A block's part of the output's `total` rows or columns. It may be empty.
  Range RowsOf(int64_t block, int64_t total, const TileKernel& kernel) const;
  Range ColsOf(int64_t block, int64_t total, const TileKernel& kernel) const;

  int64_t rows;
  int64_t cols;
};

// The depth must not be 0, here and below.
BlockGrid ChooseGrid(const MatMul& op, const TileKernel& kernel, int threads);

// On the calling thread, and without the epilogue.
void MultiplyBlock(const MatMul& op, Range rows, Range cols,
                   const TileKernel& kernel, ThreadScratch& scratch);

}  // namespace lockstep::cpu
