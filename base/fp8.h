// The two 8-bit formats of Tensor Cores. E4M3 has no infinity, and one NaN for
// each sign. E5M2 is the upper byte of FP16.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "base/half.h"

namespace lockstep {

// FP8 matmuls want their sizes to be multiples of this.
inline constexpr int64_t kFp8Multiple = 16;
// Ada was the first to have them.
inline constexpr int kLeastFp8Architecture = 89;

// To nearest, ties to even. What is too large becomes the largest finite value,
// as on a GPU. It has no branches, so that loops over it vectorize.
template <int kFractionBits, int kBias, uint32_t kLargestCode>
inline uint8_t RoundToFp8(float value) {
  constexpr int kDropped = 23 - kFractionBits;
  constexpr uint32_t kLeastNormal = uint32_t{128 - kBias} << 23;
  // Beside this number, a float's last place is a subnormal's unit.
  constexpr uint32_t kShifter = kLeastNormal + (uint32_t{kDropped} << 23);
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  const uint32_t subnormal =
      std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) +
                              std::bit_cast<float>(kShifter)) -
      kShifter;
  const uint32_t normal =
      (magnitude - (uint32_t{127 - kBias} << 23) + (1U << (kDropped - 1)) - 1 +
       (magnitude >> kDropped & 1)) >>
      kDropped;
  const uint32_t is_small = magnitude < kLeastNormal ? ~0U : 0;
  const uint32_t code =
      std::min((subnormal & is_small) | (normal & ~is_small), kLargestCode);
  return static_cast<uint8_t>((bits >> 24 & 0x80) |
                              (magnitude > 0x7F800000 ? 0x7F : code));
}

inline uint8_t FloatToE4m3(float value) {
  return RoundToFp8<3, 7, 0x7E>(value);
}
inline uint8_t FloatToE5m2(float value) {
  return RoundToFp8<2, 15, 0x7B>(value);
}

inline float E4m3ToFloat(uint8_t code) {
  if ((code & 0x7F) == 0x7F) return std::numeric_limits<float>::quiet_NaN();
  return 0x1p8F * F16ToFloat(static_cast<uint16_t>((code & 0x80) << 8 |
                                                   (code & 0x7F) << 7));
}

inline float E5m2ToFloat(uint8_t code) {
  return F16ToFloat(static_cast<uint16_t>(code << 8));
}

}  // namespace lockstep
