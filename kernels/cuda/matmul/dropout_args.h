// The ops of LoRA's dropout, as their kernels see them. A grid's y is the
// expert. Only the device knows how many rows each has, so an expert gets a
// fixed number of `slots`, which take its rows in turn.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/dropout_mask.h"

namespace lockstep::cuda {

template <typename T>
struct DropoutArgs {
  static DropoutArgs Of(const LoraProjection& op) {
    DropoutArgs args = Of(op.masks, op.x, op.a, op.u);
    args.scale = op.scale;
    return args;
  }
  static DropoutArgs Of(const LoraWeightGradient& op) {
    DropoutArgs args = Of(op.masks, op.x, op.d_a, op.d_u);
    args.a_is_fp32 = op.d_a.first.dtype == DType::kF32;
    args.accumulate = op.accumulate;
    return args;
  }
  static DropoutArgs Of(const LoraInputGradient& op) {
    return Of(op.masks, op.d_x, op.a, op.d_u);
  }
  static DropoutArgs Of(const DropoutMasks& masks, const Tensor& x,
                        const TensorStack& a, const Tensor& u) {
    return {.keys = masks.keys.As<uint32_t>(),
            .tokens = Matrix<int32_t>::Of(masks.tokens).data,
            .ends = Matrix<int32_t>::Of(masks.ends).data,
            .layer_seed = masks.layer_seed,
            .threshold = DropoutThreshold(masks.rate),
            .experts = static_cast<int>(a.count),
            .modules = static_cast<int>(masks.modules),
            .rank = static_cast<int>(masks.rank),
            .rows = static_cast<int>(x.rows),
            .cols = static_cast<int>(x.cols),
            .x = Matrix<T>::Of(x),
            .u = Matrix<T>::Of(u),
            .a = a.first.data,
            .a_stride = a.first.stride,
            .a_spacing = a.spacing};
  }

  // Enough for one turn each, unless an expert has over twice its share.
  void MakeSlotsOf(int height) {
    slots = static_cast<int>(
        std::min(CeilDiv(rows, height),
                 CeilDiv(2 * int64_t{rows}, int64_t{height} * experts)));
  }

  __device__ __forceinline__ int BeginOf(int expert) const {
    if (expert == 0) return 0;
    return ends == nullptr ? rows : max(0, min(Load(ends + expert - 1), rows));
  }
  // Of the block's expert.
  __device__ int Begin() const { return BeginOf(blockIdx.y); }
  __device__ int End() const { return BeginOf(blockIdx.y + 1); }

  __device__ __forceinline__ uint32_t KeyOfRow(int row) const {
    return Load(keys + (tokens == nullptr ? row : Load(tokens + row)));
  }
  __device__ __forceinline__ DropoutMask MaskOf(uint32_t row_key,
                                                int module) const {
    return {row_key ^ DropoutModuleKey(layer_seed, blockIdx.y, module),
            threshold};
  }

  // A module's rows of the expert's A.
  template <typename Element = T>
  __device__ __forceinline__ Matrix<Element> AOf(int module) const {
    return {reinterpret_cast<Element*>(a) +
                (blockIdx.y * a_spacing + module * rank) * a_stride,
            a_stride};
  }

  __device__ __forceinline__ void WriteGradient(int module, int j, int col,
                                                float sum) const {
    const auto write = [&](const auto& d_a) {
      if (accumulate) sum += d_a.template Read<1>(j, col)[0];
      d_a.Write(j, col, Floats<1>{{sum}});
    };
    a_is_fp32 ? write(AOf<float>(module)) : write(AOf(module));
  }

  const uint32_t* keys;
  const int32_t* tokens;
  const int32_t* ends;
  uint64_t layer_seed;
  uint32_t threshold;
  int experts, modules, rank;
  int rows, cols;
  // Each of these three may be its gradient.
  Matrix<T> x, u;
  std::byte* a;
  int64_t a_stride, a_spacing;
  int slots = 0;
  float scale = 1;
  bool a_is_fp32 = false;  // And not T.
  bool accumulate = false;
};

inline cudaError_t ZeroSpareColumns(const LoraProjection& op,
                                    const Queue& queue) {
  const Range spare{op.masks.ranks(), op.u.cols};
  return spare.size() > 0 ? Run(Zero{op.u.Cols(spare)}, queue) : cudaSuccess;
}

}  // namespace lockstep::cuda
