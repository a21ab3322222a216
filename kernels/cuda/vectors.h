// How a thread moves a few adjacent elements between memory and FP32 registers.
#pragma once

#include <cstring>

#include "kernels/cuda/ptx.h"
#include "kernels/tensor.h"

namespace lockstep::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xffffffff;
inline constexpr float kLog2E = 1.4426950408889634F;

template <int V>
struct Floats {
  __device__ float& operator[](int i) { return at[i]; }
  __device__ float operator[](int i) const { return at[i]; }

  float at[V];
};

// V elements as they are stored, which one instruction loads.
template <typename T, int V>
struct alignas(sizeof(T) * V) Stored {
  using Word = std::conditional_t<sizeof(T) * V == 2, uint16_t, uint32_t>;
  Word words[sizeof(T) * V / sizeof(Word)];
};

// Two 16-bit numbers in a word, the first in its low half.
template <typename Half>
__device__ __forceinline__ uint32_t PackPair(float first, float second) {
  uint32_t word = 0;
  if constexpr (std::is_same_v<Half, __half>) {
    const __half2_raw pair = __floats2half2_rn(first, second);
    memcpy(&word, &pair, sizeof(word));
  } else {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
    memcpy(&word, &pair, sizeof(word));
  }
  return word;
}

template <typename T, int V>
__device__ __forceinline__ Floats<V> Widen(const Stored<T, V>& stored) {
  Floats<V> values;
#pragma unroll
  for (int i = 0; i < V; ++i) {
    const uint32_t word = stored.words[i * sizeof(T) / 4];
    if constexpr (std::is_same_v<T, float>) {
      values[i] = __uint_as_float(word);
    } else if constexpr (std::is_same_v<T, __half>) {
      values[i] = __half2float(
          __half_raw{static_cast<uint16_t>(i % 2 == 0 ? word : word >> 16)});
    } else {
      values[i] = __uint_as_float(i % 2 == 0 ? word << 16 : word & 0xffff0000);
    }
  }
  return values;
}

// Rounds to nearest even.
template <typename T, int V>
__device__ __forceinline__ Stored<T, V> Narrow(const Floats<V>& values) {
  Stored<T, V> stored;
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (int i = 0; i < V; ++i) stored.words[i] = __float_as_uint(values[i]);
  } else if constexpr (V == 1) {
    stored.words[0] = static_cast<uint16_t>(PackPair<T>(values[0], 0));
  } else {
#pragma unroll
    for (int i = 0; i < V / 2; ++i)
      stored.words[i] = PackPair<T>(values[2 * i], values[2 * i + 1]);
  }
  return stored;
}

// A Tensor as a kernel sees it. Offsets are 64-bit: 16,384 rows of 131,072
// logits already reach 2^31.
template <typename T>
struct Matrix {
  static Matrix Of(const Tensor& tensor) {
    return {reinterpret_cast<T*>(tensor.data), tensor.stride};
  }

  __device__ bool present() const { return data != nullptr; }
  __device__ T* At(int64_t row, int64_t col) const {
    return data + row * stride + col;
  }

  template <int V>
  __device__ Stored<T, V> ReadStored(int64_t row, int64_t col) const {
    return Load(reinterpret_cast<const Stored<T, V>*>(At(row, col)));
  }

  template <int V>
  __device__ Floats<V> Read(int64_t row, int64_t col) const {
    if constexpr (sizeof(T) * V <= 16) {
      return Widen(ReadStored<V>(row, col));
    } else {
      const auto low = Read<V / 2>(row, col);
      const auto high = Read<V / 2>(row, col + V / 2);
      Floats<V> values;
#pragma unroll
      for (int i = 0; i < V / 2; ++i) {
        values[i] = low[i];
        values[V / 2 + i] = high[i];
      }
      return values;
    }
  }

  template <int V>
  __device__ Floats<V> ReadOrZero(int64_t row, int64_t col) const {
    return present() ? Read<V>(row, col) : Floats<V>{};
  }

  template <int V>
  __device__ void Write(int64_t row, int64_t col,
                        const Floats<V>& values) const {
    if constexpr (sizeof(T) * V <= 16) {
      Store(reinterpret_cast<Stored<T, V>*>(At(row, col)), Narrow<T>(values));
    } else {
      Floats<V / 2> low, high;
#pragma unroll
      for (int i = 0; i < V / 2; ++i) {
        low[i] = values[i];
        high[i] = values[V / 2 + i];
      }
      Write(row, col, low);
      Write(row, col + V / 2, high);
    }
  }

  T* data;
  int64_t stride;
};

template <int V>
__device__ __forceinline__ Floats<V> operator+(Floats<V> a,
                                               const Floats<V>& b) {
#pragma unroll
  for (int i = 0; i < V; ++i) a[i] += b[i];
  return a;
}

// A matrix cut into vectors, one for each thread of a grid, row after row.
struct Cells {
  struct Cell {
    int64_t row;
    int64_t col;
    bool inside;
  };

  template <int V>
  __device__ Cell Own() const {
    const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    const int64_t row = index / vectors_per_row;
    return {row, (index - row * vectors_per_row) * V, row < rows};
  }

  int64_t rows;
  int64_t vectors_per_row;
};

}  // namespace lockstep::cuda
