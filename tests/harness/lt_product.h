// The arithmetic of cublasLtMatmul, on memory that has been checked.
#pragma once

#include <library_types.h>

#include <cstddef>
#include <cstdint>

#include "base/fp8.h"
#include "base/half.h"

namespace lockstep::harness {

// The parts that make up a cublasLtEpilogue_t.
constexpr uint32_t kEpilogueRelu = 2;
constexpr uint32_t kEpilogueBias = 4;
constexpr uint32_t kEpilogueGradientOfD = 16;
constexpr uint32_t kEpilogueGelu = 32;
constexpr uint32_t kEpilogueGeluBackward = 64;
constexpr uint32_t kEpilogueAux = 128;
constexpr uint32_t kEpilogueGradientOfA = 256;
constexpr uint32_t kEpilogueGradientOfB = 512;

// A matrix after any transposition. Strides are in elements.
struct MatrixView {
  std::byte* data = nullptr;
  uint32_t type = 0;  // A cudaDataType. FP8 is only read.
  int64_t row_stride = 1;
  int64_t column_stride = 0;

  float Get(int64_t row, int64_t column) const {
    const int64_t index = row * row_stride + column * column_stride;
    if (type == CUDA_R_32F) return reinterpret_cast<const float*>(data)[index];
    if (type == CUDA_R_8F_E4M3)
      return E4m3ToFloat(std::to_integer<uint8_t>(data[index]));
    if (type == CUDA_R_8F_E5M2)
      return E5m2ToFloat(std::to_integer<uint8_t>(data[index]));
    const uint16_t bits = reinterpret_cast<const uint16_t*>(data)[index];
    return type == CUDA_R_16BF ? Bf16ToFloat(bits) : F16ToFloat(bits);
  }

  void Set(int64_t row, int64_t column, float value) const {
    const int64_t index = row * row_stride + column * column_stride;
    if (type == CUDA_R_32F) {
      reinterpret_cast<float*>(data)[index] = value;
    } else {
      reinterpret_cast<uint16_t*>(data)[index] =
          type == CUDA_R_16BF ? FloatToBf16(value) : FloatToF16(value);
    }
  }
};

// d[m, n] = epilogue(alpha * a[m, k] * b[k, n] + beta * c[m, n])
struct Product {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  MatrixView a, b, c, d, bias, aux;
  float alpha = 1;
  float beta = 0;  // If 0, `c` is not read.
  uint32_t epilogue = 0;
  bool tf32 = false;
  // Sums each half of k apart, and rounds both to d's type.
  bool split_in_output_type = false;
};

void ComputeProduct(const Product& p);

}  // namespace lockstep::harness
