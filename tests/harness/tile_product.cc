#include "tests/harness/tile_product.h"

#include <cstring>

#include "base/half.h"

namespace lockstep::harness {
namespace {

template <int kLanes>
[[gnu::always_inline]] inline void AddTileProductInVectors(const float* a,
                                                           const float* b,
                                                           int64_t depth,
                                                           float* c) {
  using Vector [[gnu::vector_size(4 * kLanes), gnu::aligned(4)]] = float;
  constexpr int kVectors = kTileRows / kLanes;
  Vector sums[kTileColumns][kVectors];
  std::memcpy(sums, c, sizeof(sums));
  for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      Vector rows;
      std::memcpy(&rows, a + k * kTileRows + i * kLanes, sizeof(rows));
#pragma GCC unroll 4
      for (int n = 0; n < kTileColumns; ++n) {
        sums[n][i] += rows * b[n * depth + k];
      }
    }
  }
  std::memcpy(c, sums, sizeof(sums));
}

#ifdef __x86_64__
[[gnu::target("avx2")]] void AddTileProductInAvx2(const float* a,
                                                  const float* b, int64_t depth,
                                                  float* c) {
  AddTileProductInVectors<8>(a, b, depth, c);
}
#endif

}  // namespace

void AddTileProduct(const float* a, const float* b, int64_t depth, float* c) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    return AddTileProductInAvx2(a, b, depth, c);
  }
#endif
  AddTileProductInVectors<4>(a, b, depth, c);
}

const float* F16Values() {
  static const float* values = [] {
    static float table[1 << 16];
    for (int bits = 0; bits < 1 << 16; ++bits) table[bits] = F16ToFloat(bits);
    return table;
  }();
  return values;
}

}  // namespace lockstep::harness
