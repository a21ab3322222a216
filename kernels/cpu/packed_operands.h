// The two operands of a matmul as a tile kernel reads them, and their product.
// Each is first a layout, which says how many cells it needs; In places it.
#pragma once

#include <optional>
#include <span>

#include "kernels/cpu/pack.h"

namespace lockstep::cpu {

// The left operand, in strips of a kernel's rows.
struct Strips {
  Strips() = default;
  // For at most `rows` × `depth` values, from a source that is [rows, depth],
  // or [depth, rows] if transposed.
  Strips(const TileKernel& kernel, int64_t rows, int64_t depth,
         bool transposed);

  Strips In(Cell* memory) const {
    Strips placed = *this;
    placed.data = memory;
    return placed;
  }

  // The same strips from one of them on, and from a depth in cells.
  Strips From(int64_t strip, int64_t depth = 0) const {
    return In(data + strip * stride + depth * depth_stride);
  }

  bool transposed = false;
  int64_t stride = 0;  // Cells from one strip to the next.
  int64_t row_stride = 0;
  int64_t depth_stride = 0;
  int64_t cells = 0;  // A multiple of 16.
  Cell* data = nullptr;
};

// The layout of a right operand that is at most `depth` values deep.
inline Panels PanelsFor(const TileKernel& kernel, int64_t depth) {
  return {kernel.panel_width, kernel.DepthOf(depth)};
}

// Both pad the source's depth with zeros, to the kernel's unit.
void PackLeft(const Tensor& source, const TileKernel& kernel,
              const Strips& strips);
// The source is [depth, columns], or [columns, depth] if transposed.
void PackRight(const Tensor& source, bool transposed, const TileKernel& kernel,
               const Panels& panels);

// A [rows, depth] source as it lies, if the kernel can read it so.
std::optional<Strips> LeftInPlace(const Tensor& source,
                                  const TileKernel& kernel);

struct PackedProduct {
  Strips a;
  Panels b;
  int64_t depth = 0;  // In cells.
  Tensor sums;        // FP32
  bool accumulate = false;
  // The sums have left the caches since they were last used.
  bool cold = false;
  // Fetched meanwhile, in order, as far as time allows.
  std::span<Lookahead> ahead;
};

void Multiply(const PackedProduct& product, const TileKernel& kernel);

}  // namespace lockstep::cpu
