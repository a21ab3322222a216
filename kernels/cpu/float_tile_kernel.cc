#include "kernels/cpu/tile_kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/float_tile_kernel.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

namespace {

// 6 × 4 sums fill 24 of 32 registers, and 6 × 2 fill 12 of 16.
constexpr int kPanelVectors = HWY_ARCH_X86 && kLanes < 16 ? 2 : 4;
constexpr int kPanelWidth = kPanelVectors * kLanes;

// Out of line, so that the loop that produced the sums keeps its registers.
HWY_NOINLINE void StoreRagged(const Tile& tile, float* sums) {
  for (int64_t r = 0; r < tile.rows; ++r) {
    const Row from(sums + r * kPanelWidth);
    const Row to(tile.c + r * tile.c_stride);
    ForEachVector(tile.cols, [&](Lanes at) SIMD_LAMBDA {
      to.Store(at, tile.accumulate ? hn::Add(from.Load(at), to.Load(at))
                                   : from.Load(at));
    });
  }
}

template <int kVectors>
HWY_NOINLINE void MultiplyVectors(const Tile& tile) {
  const FloatTag tag;
  Floats sums[kTileRows * kVectors];
#pragma GCC unroll 24
  for (Floats& sum : sums) sum = Splat(0);

  const auto* a = reinterpret_cast<const float*>(tile.a);
  const auto* b = reinterpret_cast<const float*>(tile.b);
  const int64_t row_stride = tile.a_row_stride;
  const int64_t depth_stride = tile.a_depth_stride;
#pragma GCC unroll 4
  for (int64_t k = tile.depth; k > 0;
       --k, a += depth_stride, b += kPanelWidth) {
    Floats columns[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v)
      columns[v] = hn::Load(tag, b + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < kTileRows; ++r) {
      const Floats factor = Splat(a[r * row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums[r * kVectors + v] =
            hn::MulAdd(factor, columns[v], sums[r * kVectors + v]);
      }
    }
  }

  const bool whole = tile.rows == kTileRows && tile.cols == kVectors * kLanes;
  const bool add = whole && tile.accumulate;
  alignas(64) float ragged[kTileRows * kPanelWidth];
  float* out = whole ? tile.c : ragged;
  const int64_t out_stride = whole ? tile.c_stride : kPanelWidth;
#pragma GCC unroll 24
  for (int i = 0; i < kTileRows * kVectors; ++i) {
    float* at = out + i / kVectors * out_stride + i % kVectors * kLanes;
    hn::StoreU(add ? hn::Add(sums[i], hn::LoadU(tag, at)) : sums[i], tag, at);
  }
  if (!whole) StoreRagged(tile, ragged);
}

void Multiply(const Tile& tile) {
  if (tile.cols <= kPanelWidth / 2)
    return MultiplyVectors<kPanelVectors / 2>(tile);
  MultiplyVectors<kPanelVectors>(tile);
}

}  // namespace

TileKernel Describe() {
  return {
      .values_per_cell = 1, .panel_width = kPanelWidth, .multiply = &Multiply};
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(Describe);

TileKernel FloatTileKernel() { return HWY_DYNAMIC_DISPATCH(Describe)(); }

}  // namespace lockstep::cpu
#endif
