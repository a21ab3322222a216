// How a kernel writes FP8. A thread makes 4 rows of 8 values, and transposes
// them in its registers. A warp's 32 x 32 then fill whole sectors of both
// copies, with no shared memory.
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/cuda_ops.h"
#include "kernels/cuda/vectors.h"

namespace lockstep::cuda {

inline constexpr int kOwnFp8Rows = 4;
inline constexpr int kOwnFp8Cols = 8;

// An Fp8Output as a kernel sees it.
struct Fp8Destination {
  static Fp8Destination Of(const Fp8Output& fp8, const Queue& queue) {
    return {Matrix<uint8_t>::Of(fp8.out), Matrix<uint8_t>::Of(fp8.transposed),
            fp8.scaling, reinterpret_cast<float*>(queue.scratch)};
  }

  Matrix<uint8_t> out, transposed;
  Fp8Scaling* scaling;
  // The largest magnitude that each block, or each warp, has written.
  float* largest;
};

// After such a kernel: raises scaling->seen to the first `count` of `largest`.
cudaError_t RaiseSeen(const Fp8Destination& written, int64_t count,
                      const Queue& queue);

template <DType kFormat>
class Fp8Patch {
 public:
  // Returns the largest magnitude.
  __device__ __forceinline__ float SetRow(int row,
                                          const Floats<kOwnFp8Cols>& values,
                                          float inverse_scale) {
    constexpr auto kKind = kFormat == DType::kE4M3 ? __NV_E4M3 : __NV_E5M2;
    float largest = 0;
    uint32_t pairs[kOwnFp8Cols / 2];
#pragma unroll
    for (int i = 0; i < kOwnFp8Cols; i += 2) {
      largest = fmaxf(largest, fmaxf(fabsf(values[i]), fabsf(values[i + 1])));
      pairs[i / 2] = __nv_cvt_float2_to_fp8x2(
          float2{values[i] * inverse_scale, values[i + 1] * inverse_scale},
          __NV_SATFINITE, kKind);
    }
    rows_[row] = {{pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16}};
    return largest;
  }

  __device__ __forceinline__ void Write(const Fp8Destination& a, int row,
                                        int col) const {
    if (a.out.present()) {
#pragma unroll
      for (int r = 0; r < kOwnFp8Rows; ++r)
        Store(reinterpret_cast<Fp8Values*>(a.out.At(row + r, col)), rows_[r]);
    }
    if (!a.transposed.present()) return;
#pragma unroll
    for (int c = 0; c < kOwnFp8Cols; c += 2) {
      // Two columns of two rows, and then one column of all four.
      const uint32_t pick = c % 4 == 0 ? 0x5140 : 0x7362;
      const uint32_t upper =
          __byte_perm(rows_[0].words[c / 4], rows_[1].words[c / 4], pick);
      const uint32_t lower =
          __byte_perm(rows_[2].words[c / 4], rows_[3].words[c / 4], pick);
      Store(reinterpret_cast<uint32_t*>(a.transposed.At(col + c, row)),
            __byte_perm(upper, lower, 0x5410));
      Store(reinterpret_cast<uint32_t*>(a.transposed.At(col + c + 1, row)),
            __byte_perm(upper, lower, 0x7632));
    }
  }

  // For a kernel that must trade rows between its threads.
  __device__ uint32_t& Word(int row, int half) {
    return rows_[row].words[half];
  }

 private:
  using Fp8Values = Stored<uint8_t, kOwnFp8Cols>;

  Fp8Values rows_[kOwnFp8Rows];
};

// As the op that writes them in BF16 would, so that fusing changes no bit.
__device__ __forceinline__ Floats<kOwnFp8Cols> InBf16(
    const Floats<kOwnFp8Cols>& values) {
  return Widen(Narrow<__nv_bfloat16>(values));
}

}  // namespace lockstep::cuda
