#include "base/nf4.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/arithmetic.h"

namespace lockstep {

void QuantizeNf4(std::span<const float> values, uint8_t* packed,
                 float* scales) {
  for (int64_t first = 0; first < std::ssize(values); first += kNf4Block) {
    const int64_t count = std::min(kNf4Block, std::ssize(values) - first);
    // Whole, so that the loops below have a fixed length and vectorize.
    std::array<float, kNf4Block> block{};
    std::copy_n(&values[first], count, block.begin());
    float scale = 0;
    for (const float value : block) {
      // A NaN must reach the scale, or it would pass for a weight.
      if (std::abs(value) > scale || std::isnan(value)) scale = std::abs(value);
    }
    *scales++ = scale;
    // Rounded as in bitsandbytes, which divides only in a block that is short.
    const float inverse = 1 / scale;
    for (float& value : block) {
      if (scale > 0)
        value = count == kNf4Block ? value * inverse : value / scale;
    }
    std::array<int32_t, kNf4Block> nearest{};
    for (size_t code = 1; code < kNf4Values.size(); ++code) {
      const float midpoint = (kNf4Values[code - 1] + kNf4Values[code]) / 2;
      for (int i = 0; i < kNf4Block; ++i)
        nearest[i] += block[i] > midpoint ? 1 : 0;
    }
    for (int64_t i = 0; i < count; i += 2)
      *packed++ = static_cast<uint8_t>(nearest[i] << 4 | nearest[i + 1]);
  }
}

void RoundToNf4(std::span<float> values) {
  std::vector<uint8_t> packed(CeilDiv(std::ssize(values), 2));
  std::vector<float> scales(CeilDiv(std::ssize(values), kNf4Block));
  QuantizeNf4(values, packed.data(), scales.data());
  for (int64_t i = 0; i < std::ssize(values); ++i)
    values[i] = kNf4Values[Nf4Code(packed.data(), i)] * scales[i / kNf4Block];
}

}  // namespace lockstep
