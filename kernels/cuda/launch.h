// The host's side of a kernel: picking its instance, and launching it.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <initializer_list>

#include "kernels/cuda/cuda_ops.h"
#include "kernels/cuda/vectors.h"

namespace lockstep::cuda {

inline constexpr int kBlockThreads = 256;

struct Grid {
  int64_t blocks = 1;
  int64_t blocks_y = 1;
  int threads = kBlockThreads;
  int threads_y = 1;
  int64_t shared_bytes = 0;
};

inline Grid GridOver(const Cells& cells) {
  return {.blocks = CeilDiv(cells.rows * cells.vectors_per_row, kBlockThreads)};
}

template <typename Args>
cudaError_t Launch(const Queue& queue, void (*kernel)(Args), const Grid& grid,
                   const Args& args) {
  if (grid.blocks == 0) return cudaSuccess;
  constexpr int64_t kSharedBytesWithoutAsking = 48 << 10;
  if (grid.shared_bytes > kSharedBytesWithoutAsking) {
    // Always the most, so that no later launch lowers it under a graph's.
    const cudaError_t error = cudaFuncSetAttribute(
        kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
        queue.max_shared_bytes);
    if (error != cudaSuccess) return error;
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.blocks, grid.blocks_y);
  config.blockDim = dim3(grid.threads, grid.threads_y);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = queue.stream;
  return cudaLaunchKernelEx(&config, kernel, args);
}

// Whether the tensors can be cut into aligned vectors of `width` elements.
inline bool Vectorizes(int64_t width, std::initializer_list<Tensor> tensors) {
  return std::all_of(tensors.begin(), tensors.end(), [&](const Tensor& t) {
    const int64_t bytes = std::min<int64_t>(16, width * SizeOf(t.dtype));
    return !t.present() ||
           (t.cols % width == 0 &&
            reinterpret_cast<uintptr_t>(t.data) % bytes == 0 &&
            (t.rows == 1 || t.stride * SizeOf(t.dtype) % bytes == 0));
  });
}

// Names a kernel's element type, and how many of them a thread takes at once.
template <typename T, int V = 1>
struct Instance {};

template <typename Function>
cudaError_t WithType(DType dtype, const Function& function) {
  if (dtype == DType::kBF16) return function(Instance<__nv_bfloat16>());
  if (dtype == DType::kF16) return function(Instance<__half>());
  return dtype == DType::kF32 ? function(Instance<float>())
                              : cudaErrorInvalidValue;
}

// A kernel that mostly moves 16-bit tensors takes 8 elements at once. One that
// mostly moves FP32 takes 4, since with 8 each of a warp's requests would use
// only half of every sector. Tensors that allow neither go one by one.
inline constexpr int kMostlyCompute = 8;
inline constexpr int kMostlyFp32 = 4;

template <int kWidth, typename Function>
cudaError_t WithVectors(DType dtype, std::initializer_list<Tensor> tensors,
                        const Function& function) {
  return WithType(dtype, [&]<typename T>(Instance<T> one_by_one) {
    constexpr int kFull = std::min<int>(kWidth, 16 / sizeof(T));
    return Vectorizes(kFull, tensors) ? function(Instance<T, kFull>())
                                      : function(one_by_one);
  });
}

}  // namespace lockstep::cuda
