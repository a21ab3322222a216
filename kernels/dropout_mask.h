// Which elements LoRA's dropout hides. That is a function of the token's key,
// the module and the column, so every device and layout repeats it. Changing it
// changes what a resumed job computes.
#pragma once

#include <cstdint>

#include "kernels/stochastic_rounding.h"

namespace lockstep {

// An element draws 16 bits, and is dropped if they are less than this.
constexpr uint32_t DropoutThreshold(float rate) {
  return static_cast<uint32_t>(static_cast<double>(rate) * 65536);
}

constexpr uint32_t DropoutModuleKey(uint64_t layer_seed, int64_t expert,
                                    int64_t module) {
  return HashWord(static_cast<uint32_t>(layer_seed + (expert << 8) + module));
}

// One token's, for one module.
struct DropoutMask {
  static constexpr uint32_t kPairStep = 0x9E3779B9;

  // Columns 2·pair and 2·pair + 1 draw the low and the high half.
  constexpr uint32_t Draw(int64_t pair) const {
    return HashWord(key + static_cast<uint32_t>(pair) * kPairStep);
  }
  // Ones in the half of each of the two that is kept.
  constexpr uint32_t KeptHalves(int64_t pair) const {
    const uint32_t bits = Draw(pair);
    return ((bits & 0xFFFF) >= threshold ? 0xFFFF : 0) |
           (bits >> 16 >= threshold ? 0xFFFF0000 : 0);
  }
  constexpr bool Keeps(int64_t col) const {
    return (Draw(col / 2) >> (col % 2 * 16) & 0xFFFF) >= threshold;
  }

  uint32_t key;  // The token's xor the module's.
  uint32_t threshold;
};

}  // namespace lockstep
