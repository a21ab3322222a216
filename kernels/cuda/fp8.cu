// A thread makes 4 rows of 8 values, and transposes them in its registers. A
// warp's 32 x 32 then fill whole sectors of both copies, with no shared memory.
// Plain values cost 2 bytes read and 1 written for each copy. SwiGLU's cost
// what they would in BF16.
#include <cuda_fp8.h>

#include "kernels/cuda/activation.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/reduce.h"

namespace lockstep::cuda {
namespace {

using Bf16 = __nv_bfloat16;
using Source = QuantizeFp8::Source;

constexpr int kOwnFp8Rows = 4;
constexpr int kOwnFp8Cols = 8;
// A block's warps lie four down and two across.
constexpr int kFp8TileRows = 128;
constexpr int kFp8TileCols = 64;

struct QuantizeArgs {
  Matrix<Bf16> in, d_out;
  Matrix<uint8_t> out, transposed;
  int rows;
  int cols;  // Of `in`; for SwiGLU, of its gate.
  const Fp8Scaling* scaling;
  float* largest;  // One for each block.
};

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

  __device__ __forceinline__ void Write(const QuantizeArgs& a, int row,
                                        int col) const {
    if (a.out.present()) {
#pragma unroll
      for (int r = 0; r < kOwnFp8Rows; ++r)
        Store(reinterpret_cast<Codes*>(a.out.At(row + r, col)), rows_[r]);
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

 private:
  using Codes = Stored<uint8_t, kOwnFp8Cols>;

  Codes rows_[kOwnFp8Rows];
};

// As the op that writes them in BF16 would, so that fusing changes no bit.
__device__ __forceinline__ Floats<kOwnFp8Cols> InBf16(
    const Floats<kOwnFp8Cols>& values) {
  return Widen(Narrow<Bf16>(values));
}

template <Source kSource, DType kFormat>
__device__ __forceinline__ float QuantizePatch(const QuantizeArgs& a, int row,
                                               int col, float inverse_scale) {
  constexpr int kCols = kOwnFp8Cols;
  constexpr bool kGradient = kSource == Source::kSwiGluGradient;
  // All loads come before any use, so that they are in flight together.
  Stored<Bf16, kCols> first[kOwnFp8Rows];
  [[maybe_unused]] Stored<Bf16, kCols> ups[kOwnFp8Rows];
  [[maybe_unused]] Stored<Bf16, kCols> d_outs[kOwnFp8Rows];
#pragma unroll
  for (int r = 0; r < kOwnFp8Rows; ++r) {
    first[r] = a.in.ReadStored<kCols>(row + r, col);
    if constexpr (kSource != Source::kAsIs)
      ups[r] = a.in.ReadStored<kCols>(row + r, a.cols + col);
    if constexpr (kGradient)
      d_outs[r] = a.d_out.ReadStored<kCols>(row + r, col);
  }
  Fp8Patch<kFormat> patch;
  [[maybe_unused]] Fp8Patch<kFormat> up_patch;
  float largest = 0;
#pragma unroll
  for (int r = 0; r < kOwnFp8Rows; ++r) {
    Floats<kCols> values = Widen(first[r]);
    if constexpr (kSource != Source::kAsIs) {
      const Floats<kCols> up = Widen(ups[r]);
      [[maybe_unused]] Floats<kCols> d_up;
#pragma unroll
      for (int i = 0; i < kCols; ++i) {
        const auto [value, slope] = Activate<Activation::kSwiGlu>(values[i]);
        if constexpr (kGradient) {
          const float d_out = Widen(d_outs[r])[i];
          values[i] = d_out * up[i] * slope;
          d_up[i] = d_out * value;
        } else {
          values[i] = value * up[i];
        }
      }
      values = InBf16(values);
      if constexpr (kGradient)
        largest =
            fmaxf(largest, up_patch.SetRow(r, InBf16(d_up), inverse_scale));
    }
    largest = fmaxf(largest, patch.SetRow(r, values, inverse_scale));
  }
  patch.Write(a, row, col);
  if constexpr (kGradient) up_patch.Write(a, row, a.cols + col);
  return largest;
}

template <Source kSource, DType kFormat>
__global__ void __launch_bounds__(kBlockThreads, 2)
    QuantizeFp8Kernel(const QuantizeArgs a) {
  const auto warp = static_cast<int>(threadIdx.x / kWarpSize);
  const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
  const int top = warp / 2 * kWarpSize + lane / 4 * kOwnFp8Rows;
  const int left = warp % 2 * kWarpSize + lane % 4 * kOwnFp8Cols;
  const int across = (a.cols + kFp8TileCols - 1) / kFp8TileCols;
  const int tiles = (a.rows + kFp8TileRows - 1) / kFp8TileRows * across;
  const float inverse_scale = 1 / Load(&a.scaling->scale);
  float largest = 0;
#pragma unroll 1
  for (auto tile = static_cast<int>(blockIdx.x); tile < tiles;
       tile += static_cast<int>(gridDim.x)) {
    const int row = tile / across * kFp8TileRows + top;
    const int col = tile % across * kFp8TileCols + left;
    if (row < a.rows && col < a.cols)
      largest = fmaxf(
          largest, QuantizePatch<kSource, kFormat>(a, row, col, inverse_scale));
  }
  largest = ReduceAcrossX(largest, Larger());
  if (threadIdx.x == 0) Store(a.largest + blockIdx.x, largest);
}

struct RaiseSeenArgs {
  const float* largest;
  int count;
  Fp8Scaling* scaling;
};

__global__ void __launch_bounds__(kBlockThreads)
    RaiseSeenKernel(const RaiseSeenArgs a) {
  float largest = 0;
  for (auto i = static_cast<int>(threadIdx.x); i < a.count; i += kBlockThreads)
    largest = fmaxf(largest, Load(a.largest + i));
  largest = ReduceAcrossX(largest, Larger());
  if (threadIdx.x == 0)
    Store(&a.scaling->seen, fmaxf(largest, Load(&a.scaling->seen)));
}

struct ScalingsArgs {
  Matrix<Fp8Scaling> all;
  int ranks;
  int rank;
  int count;
  float decay;
  const UpdateState* state;
};

__global__ void __launch_bounds__(kBlockThreads)
    UpdateScalingsKernel(const ScalingsArgs a) {
  const auto i = static_cast<int>(blockIdx.x * kBlockThreads + threadIdx.x);
  if (i >= a.count) return;
  const bool skipped = a.state != nullptr && Load(&a.state->skipped) != 0;
  float largest = 0;
  for (int rank = 0; rank < a.ranks && !skipped; ++rank)
    largest = fmaxf(largest, Load(&a.all.At(rank, i)->seen));
  Fp8Scaling* own = a.all.At(a.rank, i);
  Store(own, Load(own).Next(largest, skipped ? 1 : a.decay));
}

template <DType kFormat>
auto QuantizeKernelFor(Source source) {
  if (source == Source::kAsIs) return QuantizeFp8Kernel<Source::kAsIs, kFormat>;
  return source == Source::kSwiGlu
             ? QuantizeFp8Kernel<Source::kSwiGlu, kFormat>
             : QuantizeFp8Kernel<Source::kSwiGluGradient, kFormat>;
}

}  // namespace

cudaError_t Run(const QuantizeFp8& op, const Queue& queue) {
  // Many more than are resident, so that the last wave is a small part.
  constexpr int64_t kMostBlocks = 8192;
  const int64_t cols = op.source == Source::kAsIs ? op.in.cols : op.in.cols / 2;
  const int64_t blocks =
      std::min(kMostBlocks,
               CeilDiv(op.in.rows, kFp8TileRows) * CeilDiv(cols, kFp8TileCols));
  auto* largest = reinterpret_cast<float*>(queue.scratch);
  const cudaError_t error = Launch(
      queue,
      op.format() == DType::kE4M3 ? QuantizeKernelFor<DType::kE4M3>(op.source)
                                  : QuantizeKernelFor<DType::kE5M2>(op.source),
      {.blocks = blocks, .shared_bytes = kReductionBytes},
      {Matrix<Bf16>::Of(op.in), Matrix<Bf16>::Of(op.d_out),
       Matrix<uint8_t>::Of(op.out), Matrix<uint8_t>::Of(op.transposed),
       static_cast<int>(op.in.rows), static_cast<int>(cols), op.scaling,
       largest});
  if (error != cudaSuccess) return error;
  return Launch(queue, RaiseSeenKernel, {.shared_bytes = kReductionBytes},
                {largest, static_cast<int>(blocks), op.scaling});
}

cudaError_t Run(const UpdateFp8Scalings& op, const Queue& queue) {
  constexpr int64_t kFloats = sizeof(Fp8Scaling) / sizeof(float);
  return Launch(queue, UpdateScalingsKernel,
                {.blocks = CeilDiv(op.count(), kBlockThreads)},
                {{op.all.As<Fp8Scaling>(), op.all.stride / kFloats},
                 static_cast<int>(op.all.rows),
                 static_cast<int>(op.rank),
                 static_cast<int>(op.count()),
                 op.decay,
                 op.state});
}

}  // namespace lockstep::cuda
