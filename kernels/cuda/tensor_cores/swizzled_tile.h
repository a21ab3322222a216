// Tiles in shared memory on Hopper: how TMA fills them, and how wgmma reads
// them.
#pragma once

#include "kernels/cuda/hopper_ptx.h"
#include "kernels/cuda/tensor_cores/fragment.h"

namespace lockstep::cuda {

// A wgmma has 64 rows, 16 for each warp of its warpgroup.
inline constexpr int kWarpgroupRows = 64;
template <int kCols>
using WarpgroupSums = Fragment<16, kCols>;

// TMA copies boxes of 64 tokens by 64 columns of one head. A row of a box is
// 128 bytes, whose 16-byte chunk c lies at c ^ (row % 8).
inline constexpr int kBoxSide = 64;
inline constexpr int kBoxRowBytes = 128;

// Describes 16-bit elements in three dimensions, of which the first is
// contiguous. `strides` are those of the other two, in elements.
inline cudaError_t MapBoxes(void* data, const int64_t (&sizes)[3],
                            const int64_t (&strides)[2],
                            const cuuint32_t (&box)[3], CUtensorMap& map) {
  // The runtime finds it, so that nothing links the driver.
  void* encode = nullptr;
  const cudaError_t error = cudaGetDriverEntryPointByVersion(
      "cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault, nullptr);
  if (error != cudaSuccess) return error;
  if (encode == nullptr) return cudaErrorNotSupported;
  const auto unsigned_of = [](int64_t size) {
    return static_cast<cuuint64_t>(size);
  };
  const cuuint64_t extents[] = {unsigned_of(sizes[0]), unsigned_of(sizes[1]),
                                unsigned_of(sizes[2])};
  const cuuint64_t stride_bytes[] = {unsigned_of(2 * strides[0]),
                                     unsigned_of(2 * strides[1])};
  const cuuint32_t steps[] = {1, 1, 1};
  const CUresult result = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      encode)(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, data, extents,
              stride_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
              CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

// Describes a matrix as [token, head, column], so that TMA pads both a short
// head and the last tile with zeros.
inline cudaError_t MapHeads(const Tensor& matrix, int64_t head_size,
                            CUtensorMap& map) {
  // A single row may have any stride, which TMA would refuse.
  return MapBoxes(matrix.data,
                  {head_size, matrix.cols / head_size, matrix.rows},
                  {head_size, matrix.rows > 1 ? matrix.stride : matrix.cols},
                  {kBoxSide, 1, kBoxSide}, map);
}

// Describes a stack as [matrix, row, column], so that a box never holds what
// lies between the matrices.
inline cudaError_t MapStack(const TensorStack& stack, CUtensorMap& map) {
  const Tensor& first = stack.first;
  const int64_t spacing = stack.count > 1 ? stack.spacing : first.rows;
  const int64_t stride =
      stack.count * first.rows > 1 ? first.stride : first.cols;
  return MapBoxes(first.data, {first.cols, first.rows, stack.count},
                  {stride, spacing * stride}, {kBoxSide, kBoxSide, 1}, map);
}

// kRows tokens of a head, as panels of 64 columns, each a stack of boxes.
template <typename T, int kRows, int D>
struct alignas(1024) SwizzledTile {
  static constexpr int kBytes = kRows * D * sizeof(T);
  static constexpr int kPanelBytes = kRows * kBoxRowBytes;

  // One thread starts to copy the tokens from `first` on.
  __device__ __forceinline__ void Fetch(const CUtensorMap& map, int head,
                                        int first, Barrier& landed) {
#pragma unroll
    for (int panel = 0; panel < D / kBoxSide; ++panel) {
#pragma unroll
      for (int row = 0; row < kRows; row += kBoxSide)
        CopyBox(panels[panel][row], map, panel * kBoxSide, head, first + row,
                landed);
    }
  }

  // Matrix descriptors of the operand that starts at (row, col). Its rows are
  // the matmul's M or N in the first, and its K in the second.
  __device__ uint64_t KMajor(int row, int col) const {
    return Descriptor(row, col, 16);
  }
  __device__ uint64_t MnMajor(int row, int col) const {
    return Descriptor(row, col, kPanelBytes);
  }

  // From the lowest bit: the address, the leading offset and the step to the
  // next 8 rows, all in units of 16 bytes, and the 128-byte swizzle.
  __device__ uint64_t Descriptor(int row, int col, int leading_bytes) const {
    const uint32_t start = SharedAddress(this) / 16 % (1 << 14) +
                           (col / kBoxSide * kPanelBytes + row * kBoxRowBytes +
                            col % kBoxSide * 2) /
                               16;
    return (start + (leading_bytes / 16 << 16)) |
           uint64_t{8 * kBoxRowBytes / 16} << 32 | uint64_t{1} << 62;
  }

  T panels[D / kBoxSide][kRows][kBoxSide];
};

template <int kCols>
__device__ __forceinline__ void Pin(WarpgroupSums<kCols>& sums) {
  sums.ForEach([](int /*r*/, int /*c*/, float& sum) { PinRegister(sum); });
}

// Waits for all matmuls but the newest kPending, after which `sums` are whole.
template <int kPending, typename... Sums>
__device__ __forceinline__ void AwaitSums(Sums&... sums) {
  WgmmaWait<kPending>();
  (Pin(sums), ...);
}

}  // namespace lockstep::cuda
