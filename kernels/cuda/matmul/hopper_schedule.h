// Which tiles of the Hopper matmul each block takes. That has no effect on
// their results.
#pragma once

#include <algorithm>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/matmul/hopper_matmul.h"

namespace lockstep::cuda {

// A tile has so many sums on each side.
inline constexpr int kMatMulTileSide = 128;

// Makes a MatMul a grouped one, of which its `b` is the first matrix.
struct RowGroups {
  const int32_t* ends = nullptr;  // Null for one group of all rows.
  int count = 1;
  int64_t spacing = 0;  // Rows from one matrix's start to the next's.
};

struct MatMulTile {
  int group;
  int row;
  int end_row;  // Of its group.
  int col;      // Among the activation's, if there is one.
};

// Each group's tiles are numbered down the columns of a panel of rows, panel
// after panel, and dealt to the blocks in turn. So a panel of `a` stays in the
// L2 cache, while `b` passes through it once for each panel.
class TileSchedule {
 public:
  TileSchedule(const MatMul& op, const RowGroups& groups)
      : groups_(groups), rows_(static_cast<int>(op.a.rows)) {
    constexpr int64_t kPanelBytes = 12 << 20;  // A quarter of an H100's cache.
    // They are then half of a tile's sums.
    const bool has_gates = op.epilogue == MatMul::Epilogue::kGated;
    tile_cols_ = has_gates ? kMatMulTileSide / 2 : kMatMulTileSide;
    across_ = static_cast<int>(CeilDiv(op.out.cols, kMatMulTileSide));
    panel_height_ = static_cast<int>(std::clamp<int64_t>(
        kPanelBytes / (kMatMulTileSide * op.a.cols * SizeOf(op.a.dtype)), 8,
        32));
  }

  // No more than there can be tiles.
  int64_t BlocksOn(const Queue& queue) const {
    return std::min<int64_t>(
        TilesIn(rows_) + int64_t{groups_.count - 1} * across_,
        queue.multiprocessors - queue.reserved_multiprocessors);
  }

  constexpr int TilesIn(int rows) const { return TilesDown(rows) * across_; }

  // Calls function(tile, number), counting the block's tiles from 0.
  template <typename Function>
  __device__ __forceinline__ void ForOwnTiles(Function function) const {
    auto index = static_cast<int>(blockIdx.x);
    uint32_t number = 0;
#pragma unroll 1
    for (int group = 0, begin = 0; group < groups_.count; ++group) {
      const int end = groups_.ends == nullptr
                          ? rows_
                          : max(begin, min(Load(groups_.ends + group), rows_));
      const int tiles = TilesIn(end - begin);
#pragma unroll 1
      for (; index < tiles; index += static_cast<int>(gridDim.x)) {
        const int top = index / (panel_height_ * across_) * panel_height_;
        const int height = min(panel_height_, TilesDown(end - begin) - top);
        const int within = index - top * across_;
        function(
            MatMulTile{group, begin + (top + within % height) * kMatMulTileSide,
                       end, within / height * tile_cols_},
            number++);
      }
      index -= tiles;
      begin = end;
    }
  }

 private:
  static constexpr int TilesDown(int rows) {
    return (rows + kMatMulTileSide - 1) / kMatMulTileSide;
  }

  RowGroups groups_;
  int rows_;
  int tile_cols_;
  int across_;
  int panel_height_;  // In tiles.
};

}  // namespace lockstep::cuda
