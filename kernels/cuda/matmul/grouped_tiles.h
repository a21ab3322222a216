// How the grouped matmuls are cut into square tiles of sums, one for each
// block. The grid depends only on the shapes, and a block reads `ends` to find
// its tile.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/unfused.h"

namespace lockstep::cuda {

// Which operands have the sum's index along their rows.
enum class GroupedLayout : uint8_t {
  kForward,   // Both.
  kBackward,  // Only `a`.
  kGradient,  // Neither. The sum is over a group's rows.
};

// A block's work. Its operands and its result start at the tile's corner.
template <typename T>
struct GroupedTile {
  __device__ bool IsInside(int row, int col) const {
    return row >= first_row && row < rows && col >= first_col && col < cols;
  }

  Matrix<T> a{}, b{}, bias{};
  int64_t out_offset = 0;  // In elements.
  // Where the result ends, which may be past the tile. No rows, no work.
  int rows = 0, cols = 0;
  int first_row = 0, first_col = 0;
  int depth = 0;
};

template <typename T>
struct GroupedArgs {
  static GroupedArgs Of(const GroupedMatMul& op) {
    return {.layout = op.transpose_b ? GroupedLayout::kForward
                                     : GroupedLayout::kBackward,
            .ends = op.ends.As<int32_t>(),
            .groups = static_cast<int>(op.b.count),
            .all_rows = static_cast<int>(op.a.rows),
            .a = Matrix<T>::Of(op.a),
            .b = Matrix<T>::Of(op.b.first),
            .bias = Matrix<T>::Of(op.bias),
            .spacing = op.b.spacing,
            .out = op.out.data,
            .out_stride = op.out.stride,
            .cols = static_cast<int>(op.out.cols),
            .depth = static_cast<int>(op.a.cols),
            .scale = op.scale};
  }

  static GroupedArgs Of(const GroupedWeightGradient& op) {
    return {.layout = GroupedLayout::kGradient,
            .ends = op.ends.As<int32_t>(),
            .groups = static_cast<int>(op.out.count),
            .all_rows = static_cast<int>(op.a.rows),
            .a = Matrix<T>::Of(op.a),
            .b = Matrix<T>::Of(op.b),
            .spacing = op.out.spacing,
            .out = op.out.first.data,
            .out_stride = op.out.first.stride,
            .rows = static_cast<int>(op.a.cols),
            .cols = static_cast<int>(op.b.cols),
            .out_is_fp32 = op.out.first.dtype == DType::kF32,
            .accumulate = op.accumulate};
  }

  int64_t Blocks(int side) const {
    const int64_t down = layout == GroupedLayout::kGradient
                             ? groups * CeilDiv(rows, side)
                             : FirstSlot(groups, all_rows, side);
    return down * CeilDiv(cols, side);
  }

  // `known_layout` is `layout`, which a kernel may have as a constant.
  template <int kSide>
  __device__ __forceinline__ GroupedTile<T> OwnTile(
      GroupedLayout known_layout) const {
    return known_layout == GroupedLayout::kGradient
               ? GradientTile<kSide>()
               : MatMulTile<kSide>(known_layout == GroupedLayout::kForward);
  }

  template <typename Out>
  __device__ Matrix<Out> OutOf(const GroupedTile<T>& tile) const {
    return {reinterpret_cast<Out*>(out) + tile.out_offset, out_stride};
  }

  // Each group has a run of slots, with room for a row of tiles in each. A run
  // may be one too long, but is found without adding up those before it.
  static constexpr int FirstSlot(int group, int begin, int side) {
    return begin / side + (group < begin ? group : begin);
  }

  __device__ __forceinline__ int BeginOf(int group) const {
    return group == 0 ? 0 : max(0, min(Load(ends + group - 1), all_rows));
  }

  // Tiles are numbered down the columns of a panel of rows, panel after panel,
  // so that the blocks that run together share their operands in the L2 cache.
  static __device__ __forceinline__ int2 RowAndColOf(int index, int down,
                                                     int across) {
    constexpr int kPanelHeight = 8;
    const int top = index / (kPanelHeight * across) * kPanelHeight;
    const int height = min(kPanelHeight, down - top);
    const int within = index - top * across;
    return {top + within % height, within / height};
  }

  template <int kSide>
  __device__ __forceinline__ GroupedTile<T> MatMulTile(bool transpose_b) const {
    const int across = (cols + kSide - 1) / kSide;
    const auto block = static_cast<int>(blockIdx.x);
    const int slot = block / across;
    int group = 0;
#pragma unroll 1
    for (int past = groups; past - group > 1;) {
      const int middle = (group + past) / 2;
      if (FirstSlot(middle, BeginOf(middle), kSide) <= slot) {
        group = middle;
      } else {
        past = middle;
      }
    }
    const int begin = BeginOf(group);
    const int end = BeginOf(group + 1);
    const int down = (end - begin + kSide - 1) / kSide;
    const int index = block - FirstSlot(group, begin, kSide) * across;
    if (index >= down * across) return {};
    const int2 place = RowAndColOf(index, down, across);
    const int row = begin + place.x * kSide;
    const int col = place.y * kSide;
    const int64_t matrix = group * spacing;
    return {.a = {a.At(row, 0), a.stride},
            .b = {transpose_b ? b.At(matrix + col, 0) : b.At(matrix, col),
                  b.stride},
            .bias = {bias.present() ? bias.At(group, col) : nullptr, 0},
            .out_offset = row * out_stride + col,
            .rows = end - row,
            .cols = cols - col,
            .depth = depth};
  }

  template <int kSide>
  __device__ __forceinline__ GroupedTile<T> GradientTile() const {
    const int across = (cols + kSide - 1) / kSide;
    const int down = (rows + kSide - 1) / kSide;
    const auto block = static_cast<int>(blockIdx.x);
    const int group = block / (down * across);
    const int begin = BeginOf(group);
    const int group_rows = BeginOf(group + 1) - begin;
    if (group_rows <= 0 && accumulate) return {};
    const int2 place = RowAndColOf(block % (down * across), down, across);
    const int row = place.x * kSide;
    const int col = place.y * kSide;
    return {.a = {a.At(begin, row), a.stride},
            .b = {b.At(begin, col), b.stride},
            .out_offset = (group * spacing + row - first_row) * out_stride +
                          col - first_col,
            .rows = rows - row,
            .cols = cols - col,
            .first_row = first_row - row,
            .first_col = first_col - col,
            .depth = group_rows};
  }

  GroupedLayout layout;
  const int32_t* ends;
  int groups;
  int all_rows;
  Matrix<T> a, b, bias{};
  int64_t spacing;  // Of the stack, which is `b`, or a gradient's `out`.
  std::byte* out;
  int64_t out_stride;
  int rows = 0;  // Of a gradient's matrix.
  int cols;
  // So many of a gradient's rows and columns are only padding before `out`.
  int first_row = 0, first_col = 0;
  int depth = 0;  // Except of a gradient.
  float scale = 1;
  bool out_is_fp32 = false;  // And not T.
  bool accumulate = false;
};

// Has multiply() write the sums to `out`, and runs the epilogue as a pass of
// its own.
template <typename Multiply>
cudaError_t WithEpilogueApart(const GroupedMatMul& op, const Queue& queue,
                              const Multiply& multiply) {
  cudaError_t error = cudaSuccess;
  const MatMul all_rows = op.ForGroup(0, {0, op.a.rows});
  RunUnfused(all_rows, [&]<typename Plain>(const Plain& plain) {
    if (error != cudaSuccess) return;
    if constexpr (std::is_same_v<Plain, MatMul>) {
      error = multiply();
    } else {
      error = Run(plain, queue);
    }
  });
  return error;
}

}  // namespace lockstep::cuda
