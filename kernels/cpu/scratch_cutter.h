#pragma once

#include "kernels/cpu/packed_operands.h"

namespace lockstep::cpu {

// Hands out consecutive parts of scratch memory, each on a cache line. With no
// memory it only counts, so that one constructor both sizes and cuts a buffer.
class ScratchCutter {
 public:
  explicit ScratchCutter(const TileKernel& kernel, Cell* memory = nullptr)
      : kernel_(kernel), memory_(memory) {}

  // The cells that `Parts(cutter, shape)` takes.
  template <typename Parts, typename Shape>
  static int64_t SizeOf(const TileKernel& kernel, const Shape& shape) {
    ScratchCutter counter(kernel);
    static_cast<void>(Parts(counter, shape));
    return counter.used_;
  }

  template <typename Parts, typename Shape>
  static Parts Cut(const TileKernel& kernel, const Shape& shape, Cell* memory) {
    ScratchCutter cutter(kernel, memory);
    return Parts(cutter, shape);
  }

  int64_t strip_rows() const { return kernel_.strip_rows; }

  Strips Left(int64_t rows, int64_t depth, bool transposed = false) {
    const Strips layout(kernel_, rows, depth, transposed);
    return layout.In(Take(layout.cells));
  }

  Panels Right(int64_t depth, int64_t cols) {
    const Panels layout = PanelsFor(kernel_, depth);
    return layout.In(Take(layout.CellsFor(cols)));
  }

  // Its rows are whole cache lines.
  Tensor Sums(int64_t rows, int64_t cols) {
    const int64_t stride = RoundUp(cols, 16);
    return {reinterpret_cast<std::byte*>(Take(rows * stride)), DType::kF32,
            rows, cols, stride};
  }

 private:
  Cell* Take(int64_t cells) {
    Cell* part = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += cells;
    return part;
  }

  const TileKernel& kernel_;
  Cell* memory_;
  int64_t used_ = 0;
};

}  // namespace lockstep::cpu
