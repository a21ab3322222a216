// The FP32 arithmetic under both mma.sync and cuBLASLt.
#pragma once

#include <cstdint>

namespace lockstep::harness {

constexpr int kTileRows = 16;
constexpr int kTileColumns = 4;

// c[n][m] += sum over k of a[k][m] * b[n][k], in order of k and with no fused
// rounding, so the bits do not depend on the processor.
//   a [depth, kTileRows], b [kTileColumns, depth], c [kTileColumns, kTileRows]
void AddTileProduct(const float* a, const float* b, int64_t depth, float* c);

// Every FP16 value, indexed by its bits.
const float* F16Values();

}  // namespace lockstep::harness
