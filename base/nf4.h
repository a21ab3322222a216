// NF4, the 4-bit format of QLoRA, as bitsandbytes stores it. A tensor is cut,
// row after row, into blocks that each have a scale: their largest magnitude.
// An element is an index into kNf4Values, and a byte holds two, the first in
// its high half.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace lockstep {

inline constexpr int64_t kNf4Block = 64;

// Quantiles of the normal distribution, from the QLoRA paper (appendix E).
inline constexpr std::array<float, 16> kNf4Values = {-1.0F,
                                                     -0.6961928009986877F,
                                                     -0.5250730514526367F,
                                                     -0.39491748809814453F,
                                                     -0.28444138169288635F,
                                                     -0.18477343022823334F,
                                                     -0.09105003625154495F,
                                                     0.0F,
                                                     0.07958029955625534F,
                                                     0.16093020141124725F,
                                                     0.24611230194568634F,
                                                     0.33791524171829224F,
                                                     0.44070982933044434F,
                                                     0.5626170039176941F,
                                                     0.7229568362236023F,
                                                     1.0F};

// The code of element `index`.
constexpr int Nf4Code(const uint8_t* packed, int64_t index) {
  return index % 2 == 0 ? packed[index / 2] >> 4 : packed[index / 2] & 15;
}

// On the host. `values` start at a block's edge. Writes a byte for every two of
// them and a scale for every block, counting any that is left over.
void QuantizeNf4(std::span<const float> values, uint8_t* packed, float* scales);

// Replaces `values` by what NF4 makes of them.
void RoundToNf4(std::span<float> values);

}  // namespace lockstep
