// Seeded randomness that is the same on every machine and in every release,
// which <random>'s distributions do not promise. Sample order and initial
// weights depend on these bits: do not change them.
#pragma once

#include <cmath>
#include <cstdint>

namespace lockstep {

// SplitMix64's output function: a bijection that spreads every input bit.
constexpr uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// An independent seed for the purpose that `label` stands for.
constexpr uint64_t DeriveSeed(uint64_t seed, uint64_t label) {
  return Mix(Mix(seed + 1) + label);
}

class Random {
 public:
  explicit Random(uint64_t seed) : state_(Mix(seed)) {}

  uint64_t Bits() { return Mix(state_ += 0x9E3779B97F4A7C15); }

  // In [low, high].
  int64_t Between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(Bits() % (high - low + 1));
  }

  // In [0, 1).
  double Uniform() { return static_cast<double>(Bits() >> 11) * 0x1p-53; }

  // Standard normal, by the polar method.
  double Normal() {
    has_spare_ = !has_spare_;
    if (!has_spare_) return spare_;
    while (true) {
      const double x = 2 * Uniform() - 1;
      const double y = 2 * Uniform() - 1;
      const double radius = std::fma(x, x, y * y);
      if (radius >= 1 || radius == 0) continue;
      const double scale = std::sqrt(-2 * std::log(radius) / radius);
      spare_ = y * scale;
      return x * scale;
    }
  }

 private:
  uint64_t state_;
  double spare_ = 0;
  bool has_spare_ = false;
};

}  // namespace lockstep
