// MXFP4, the 4-bit format of gpt-oss's experts. A row is cut into blocks that
// each have a scale of one byte, which stands for 2^(scale - 127). An element
// is an index into kMxfp4Values, and a byte holds two, the first in its low
// half.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace lockstep {

inline constexpr int64_t kMxfp4Block = 32;
inline constexpr int kMxfp4ScaleBias = 127;

inline constexpr std::array<float, 16> kMxfp4Values = {
    0.0F,  0.5F,  1.0F,  1.5F,  2.0F,  3.0F,  4.0F,  6.0F,
    -0.0F, -0.5F, -1.0F, -1.5F, -2.0F, -3.0F, -4.0F, -6.0F};

// Both are on the host, and take whole blocks. Values that came from MXFP4 are
// encoded exactly.
void QuantizeMxfp4(std::span<const float> values, uint8_t* packed,
                   uint8_t* scales);
void DequantizeMxfp4(const uint8_t* packed, const uint8_t* scales,
                     std::span<float> values);

}  // namespace lockstep
