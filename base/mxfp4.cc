#include "base/mxfp4.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

// The nearest, and of two the one with an even index.
int Mxfp4IndexOf(float value) {
  const float magnitude = std::abs(value);
  int index = 0;
  for (int next = 1; next < 8; ++next) {
    const float middle = (kMxfp4Values[next - 1] + kMxfp4Values[next]) / 2;
    index += (next % 2 == 0 ? magnitude >= middle : magnitude > middle) ? 1 : 0;
  }
  return std::signbit(value) ? index + 8 : index;
}

}  // namespace

void QuantizeMxfp4(std::span<const float> values, uint8_t* packed,
                   uint8_t* scales) {
  for (size_t first = 0; first < values.size(); first += kMxfp4Block) {
    const std::span<const float> block = values.subspan(first, kMxfp4Block);
    float largest = 0;
    for (const float value : block)
      largest = std::max(largest, std::abs(value));
    // The largest then lies in [4, 8).
    const int exponent =
        largest > 0 ? std::clamp(std::ilogb(largest) - 2, -kMxfp4ScaleBias, 125)
                    : 0;
    *scales++ = static_cast<uint8_t>(exponent + kMxfp4ScaleBias);
    const float inverse = std::ldexp(1.0F, -exponent);
    for (size_t i = 0; i < block.size(); i += 2)
      *packed++ =
          static_cast<uint8_t>(Mxfp4IndexOf(block[i] * inverse) |
                               (Mxfp4IndexOf(block[i + 1] * inverse) << 4));
  }
}

void DequantizeMxfp4(const uint8_t* packed, const uint8_t* scales,
                     std::span<float> values) {
  for (size_t first = 0; first < values.size(); first += kMxfp4Block) {
    const float scale = std::ldexp(1.0F, *scales++ - kMxfp4ScaleBias);
    for (size_t i = first; i < first + kMxfp4Block; i += 2, ++packed) {
      values[i] = kMxfp4Values[*packed & 15] * scale;
      values[i + 1] = kMxfp4Values[*packed >> 4] * scale;
    }
  }
}

}  // namespace lockstep
