// For kernels in which each warp works alone on one item, such as a token.
#pragma once

#include "kernels/cuda/launch.h"

namespace lockstep::cuda {

inline constexpr int kWarpsPerBlock = kBlockThreads / kWarpSize;

inline Grid GridOfWarps(int64_t items, int64_t shared_bytes_each = 0) {
  return {.blocks = CeilDiv(items, kWarpsPerBlock),
          .threads = kWarpSize,
          .threads_y = kWarpsPerBlock,
          .shared_bytes = kWarpsPerBlock * shared_bytes_each};
}

__device__ __forceinline__ int64_t ItemOfWarp() {
  return int64_t{blockIdx.x} * kWarpsPerBlock + threadIdx.y;
}

// Each warp has `count` values of its own.
template <typename T>
__device__ __forceinline__ T* SharedOfWarp(int count) {
  return reinterpret_cast<T*>(SharedMemory()) + threadIdx.y * count;
}

// Calls function(col) for each of this lane's vectors of a row.
template <int V, typename Function>
__device__ __forceinline__ void ForVectorsOfLane(int width, Function function) {
  for (auto col = static_cast<int>(threadIdx.x * V); col < width;
       col += kWarpSize * V)
    function(col);
}

}  // namespace lockstep::cuda
