// What the tests of the grouped matmuls share.
#pragma once

#include <functional>
#include <vector>

#include "kernels/cuda/matmul/grouped_engine.h"
#include "tests/harness/harness.h"

namespace lockstep {

// By the instructions that ran. `work` must wait for its kernels.
inline cuda::GroupedKernel BestGroupedKernelIn(
    const std::function<void()>& work) {
  harness::StartCountingTraffic();
  work();
  const harness::Traffic traffic = harness::StopCountingTraffic();
  if (traffic.bulk_copied_bytes > 0) return cuda::GroupedKernel::kHopper;
  return traffic.mmas > 0 ? cuda::GroupedKernel::kMma
                          : cuda::GroupedKernel::kPlain;
}

// Some ops of a layer of four experts with adapters of rank 4, as a dry run
// finds them: forward, an adapter's input, backward, and a gradient.
inline std::vector<cuda::GroupedOp> DryExpertOps() {
  constexpr int64_t kExperts = 4, kRows = 140, kWidth = 72, kSpare = 8;
  // It is never touched.
  alignas(256) static std::byte nowhere[1 << 17];
  const auto matrix = [](int64_t rows, int64_t cols) {
    return Tensor::Dense(nowhere, DType::kBF16, rows, cols);
  };
  const Tensor ends = Tensor::Dense(nowhere, DType::kI32, 1, kExperts);
  const Tensor x = matrix(kRows, kWidth + kSpare);
  const TensorStack in{matrix(2 * kWidth + kSpare, x.cols), kExperts,
                       2 * kWidth + kSpare};
  return {
      GroupedMatMul{.ends = ends,
                    .a = x,
                    .b = in.Rows({0, 2 * kWidth}),
                    .transpose_b = true,
                    .bias = matrix(kExperts, 2 * kWidth),
                    .out = matrix(kRows, 2 * kWidth),
                    .epilogue = MatMul::Epilogue::kGated,
                    .aux = matrix(kRows, kWidth),
                    .activation = Activation::kClampedSwiGlu},
      GroupedMatMul{.ends = ends,
                    .a = x.Cols({0, kWidth}),
                    .b = in.Rows({2 * kWidth, in.spacing}).Cols({0, kWidth}),
                    .transpose_b = true,
                    .out = x.Cols({kWidth, x.cols}),
                    .scale = 2},
      GroupedMatMul{.ends = ends,
                    .a = x,
                    .b = in.Rows({0, x.cols}).Cols({0, kWidth}),
                    .out = matrix(kRows, kWidth),
                    .epilogue = MatMul::Epilogue::kGatedGradientAndValue,
                    .aux = matrix(kRows, 2 * kWidth)},
      GroupedWeightGradient{
          ends,
          x.Cols({kWidth + 4, x.cols}),
          x.Cols({0, kWidth}),
          {Tensor::Dense(nowhere, DType::kF32, 4, kWidth), kExperts, 4}}};
}

}  // namespace lockstep
