#include "tests/harness/lt_product.h"

#include <library_types.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <vector>

#include "base/half.h"
#include "tests/harness/tile_product.h"

namespace lockstep::harness {
namespace {

float RoundToTf32(float value) {
  if (!std::isfinite(value)) return value;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(value) + 0x1000) &
                              ~uint32_t{0x1FFF});
}

float RoundToType(float value, uint32_t type) {
  if (type == CUDA_R_16BF) return Bf16ToFloat(FloatToBf16(value));
  return type == CUDA_R_16F ? F16ToFloat(FloatToF16(value)) : value;
}

int64_t TilesFor(int64_t count, int64_t tile) {
  return (count + tile - 1) / tile;
}

// The part of a * b for k in [begin, end), in tiles of [columns, rows].
std::vector<float> SumTiles(const Product& p, int64_t begin, int64_t end) {
  const int64_t depth = end - begin;
  const int64_t row_tiles = TilesFor(p.m, kTileRows);
  const int64_t column_tiles = TilesFor(p.n, kTileColumns);
  const auto input = [&](const MatrixView& matrix, int64_t i, int64_t j) {
    return p.tf32 ? RoundToTf32(matrix.Get(i, j)) : matrix.Get(i, j);
  };
  std::vector<float> b(column_tiles * kTileColumns * depth);
  for (int64_t j = 0; j < p.n; ++j) {
    for (int64_t k = 0; k < depth; ++k) {
      b[j * depth + k] = input(p.b, begin + k, j);
    }
  }
  std::vector<float> a(depth * kTileRows);
  std::vector<float> sums(row_tiles * column_tiles * kTileRows * kTileColumns);
  float* tile = sums.data();
  for (int64_t first = 0; first < p.m; first += kTileRows) {
    const int64_t rows = std::min<int64_t>(kTileRows, p.m - first);
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t i = 0; i < rows; ++i) {
        a[k * kTileRows + i] = input(p.a, first + i, begin + k);
      }
    }
    for (int64_t j = 0; j < p.n; j += kTileColumns) {
      AddTileProduct(a.data(), b.data() + j * depth, depth, tile);
      tile += kTileRows * kTileColumns;
    }
  }
  return sums;
}

std::vector<float> SumAllOfK(const Product& p) {
  if (!p.split_in_output_type) return SumTiles(p, 0, p.k);
  std::vector<float> sums = SumTiles(p, 0, p.k / 2);
  const std::vector<float> rest = SumTiles(p, p.k / 2, p.k);
  for (size_t i = 0; i < sums.size(); ++i) {
    sums[i] = RoundToType(sums[i], p.d.type) + RoundToType(rest[i], p.d.type);
  }
  return sums;
}

constexpr float kGeluScale =
    std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
constexpr float kGeluCubic = 0.044715F;

float GeluTanh(float x) {
  return std::tanh(kGeluScale * (x + kGeluCubic * x * x * x));
}

float GeluSlope(float x) {
  const float t = GeluTanh(x);
  return (1 + t + x * (1 - t * t) * kGeluScale * (1 + 3 * kGeluCubic * x * x)) /
         2;
}

float ApplyEpilogue(const Product& p, int64_t i, int64_t j, float value) {
  if ((p.epilogue & kEpilogueBias) != 0) value += p.bias.Get(i, 0);
  if ((p.epilogue & kEpilogueRelu) != 0) return std::max(value, 0.0F);
  if ((p.epilogue & kEpilogueGeluBackward) != 0) {
    return value * GeluSlope(p.aux.Get(i, j));
  }
  if ((p.epilogue & kEpilogueAux) != 0) p.aux.Set(i, j, value);
  if ((p.epilogue & kEpilogueGelu) == 0) return value;
  return value * (1 + GeluTanh(value)) / 2;
}

// Overwrites the bias with the sums along the rows of `matrix`.
void StoreRowSums(const MatrixView& bias, const MatrixView& matrix,
                  int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i) {
    float sum = 0;
    for (int64_t j = 0; j < columns; ++j) sum += matrix.Get(i, j);
    bias.Set(i, 0, sum);
  }
}

}  // namespace

void ComputeProduct(const Product& p) {
  const std::vector<float> sums = SumAllOfK(p);
  const int64_t padded_n = TilesFor(p.n, kTileColumns) * kTileColumns;
  for (int64_t j = 0; j < p.n; ++j) {
    for (int64_t i = 0; i < p.m; ++i) {
      float value =
          p.alpha *
          sums[(i / kTileRows * padded_n + j) * kTileRows + i % kTileRows];
      if (p.beta != 0) value += p.beta * p.c.Get(i, j);
      p.d.Set(i, j, ApplyEpilogue(p, i, j, value));
    }
  }
  if ((p.epilogue & kEpilogueGradientOfD) != 0) {
    StoreRowSums(p.bias, p.d, p.m, p.n);
  } else if (p.epilogue == kEpilogueGradientOfA) {
    StoreRowSums(p.bias, p.a, p.m, p.k);
  } else if (p.epilogue == kEpilogueGradientOfB) {
    MatrixView transposed = p.b;
    std::swap(transposed.row_stride, transposed.column_stride);
    StoreRowSums(p.bias, transposed, p.n, p.k);
  }
}

}  // namespace lockstep::harness
