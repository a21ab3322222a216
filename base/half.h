// Scalar BF16 and FP16 conversions: to nearest, ties to even, keeping
// infinities, NaNs and subnormals.
#pragma once

#include <bit>
#include <cstdint>

namespace lockstep {

inline float Bf16ToFloat(uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

inline uint16_t FloatToBf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return 0x7FC0;
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

inline float F16ToFloat(uint16_t bits) {
  const uint32_t exponent = (bits >> 10) & 0x1F;
  const uint32_t fraction = bits & 0x3FF;
  const uint32_t wide_exponent = exponent == 0x1F ? 0xFF : exponent + 112;
  const float magnitude =
      exponent == 0
          ? static_cast<float>(fraction) * 0x1p-24F
          : std::bit_cast<float>(wide_exponent << 23 | fraction << 13);
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

inline uint16_t FloatToF16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  uint32_t half = 0;
  if (magnitude > 0x7F800000) {
    half = 0x7E00;
  } else if (magnitude >= std::bit_cast<uint32_t>(65520.0F)) {
    half = 0x7C00;
  } else if (magnitude < std::bit_cast<uint32_t>(0x1p-14F)) {
    // Beside 0.5 a float's last place is 2^-24, an FP16 subnormal's unit.
    half = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
           std::bit_cast<uint32_t>(0.5F);
  } else {
    half = (magnitude - (112U << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  }
  return static_cast<uint16_t>(((bits >> 16) & 0x8000) | half);
}

}  // namespace lockstep
