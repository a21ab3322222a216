// Rounding to BF16 that is right on average, so that updates smaller than the
// last place still add up. The noise is a function of a parameter's seed, the
// update's number and the element, so every device and layout repeats it.
// Changing it changes what a resumed job computes.
#pragma once

#include <cstdint>

#include "base/random.h"

namespace lockstep {

// Chris Wellons's lowbias32 constants: every input bit flips half the output.
inline constexpr uint32_t kNoiseFactor1 = 0x7FEB352D;
inline constexpr uint32_t kNoiseFactor2 = 0x846CA68B;

constexpr uint32_t HashWord(uint32_t x) {
  x = (x ^ (x >> 16)) * kNoiseFactor1;
  x = (x ^ (x >> 15)) * kNoiseFactor2;
  return x ^ (x >> 16);
}

// One update of one parameter.
struct RoundingNoise {
  // 16 bits for each value that AdamW stores.
  struct Draw {
    uint32_t weight;
    uint32_t moment1;
    uint32_t moment2;
  };

  constexpr RoundingNoise(uint64_t seed, int64_t update)
      : offset(static_cast<uint32_t>(DeriveSeed(seed, update))),
        mask(static_cast<uint32_t>(DeriveSeed(seed, update) >> 32)) {}

  constexpr Draw For(int64_t element) const {
    const uint32_t first = HashWord(static_cast<uint32_t>(element) + offset);
    const uint32_t second = HashWord(first ^ mask);
    return {second >> 16, second & 0xFFFF, first >> 16};
  }

  uint32_t offset;
  uint32_t mask;
};

// FP32 bits that BF16 holds exactly: one of the two neighbours of `bits`, the
// nearer with the greater chance. Infinities and NaNs take no noise.
constexpr uint32_t RoundStochastically(uint32_t bits, uint32_t noise) {
  constexpr uint32_t kExponent = 0x7F800000;
  return (bits + ((bits & kExponent) == kExponent ? 0 : noise)) & 0xFFFF0000;
}

}  // namespace lockstep
