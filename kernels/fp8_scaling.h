// Delayed scaling: a tensor's scale comes from the steps before, so the kernel
// that makes its values can write them in FP8 at once.
#pragma once

#include <bit>
#include <cstdint>

#include "base/dtype.h"
#include "base/fp8.h"

namespace lockstep {

// One for each tensor that is quantized. It lives on the device.
struct alignas(16) Fp8Scaling {
  // With room for the tensor to grow before it saturates: by 1.75 times in
  // E4M3, and by 14 in E5M2, since gradients vary more.
  static constexpr Fp8Scaling For(DType format, float remembered) {
    return {.remembered = remembered,
            .limit = format == DType::kE4M3 ? 256.0F : 4096.0F};
  }

  // After a step in which all ranks together saw magnitudes up to `largest`.
  constexpr Fp8Scaling Next(float largest, float decay) const {
    constexpr float kLeastScale = 0x1p-80F;
    constexpr float kMostScale = 0x1p80F;
    const float decayed = decay * remembered;
    const float kept =
        largest > decayed && largest < kMostScale ? largest : decayed;
    const float ratio = kept / limit > kLeastScale ? kept / limit : kLeastScale;
    const uint32_t power =
        (std::bit_cast<uint32_t>(ratio) + 0x7FFFFF) & 0x7F800000;
    return {kept > 0 ? std::bit_cast<float>(power) : 1, 0, kept, limit};
  }

  // A value is its code times this power of two, so scaling itself rounds
  // nothing.
  float scale = 1;
  float seen = 0;  // The largest magnitude in this step, on this rank.
  float remembered =
      0;            // That of earlier steps, decayed. Checkpoints store it.
  float limit = 0;  // The code that `remembered` must not pass.
};

}  // namespace lockstep
