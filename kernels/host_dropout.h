// DropoutMasks, for the back ends whose tensors are in the host's memory.
#pragma once

#include "kernels/dropout_mask.h"
#include "kernels/ops/lora_dropout.h"

namespace lockstep {

// Without experts, there is one group.
inline Range GroupRowsOf(const DropoutMasks& masks, int64_t expert,
                         int64_t all_rows) {
  if (!masks.ends.present()) return {0, all_rows};
  const int32_t* end = masks.ends.As<int32_t>() + expert;
  return {expert == 0 ? 0 : end[-1], *end};
}

inline DropoutMask MaskOf(const DropoutMasks& masks, int64_t expert,
                          int64_t module, int64_t row) {
  const int64_t token =
      masks.tokens.present() ? masks.tokens.As<int32_t>()[row] : row;
  return {masks.keys.As<uint32_t>()[token] ^
              DropoutModuleKey(masks.layer_seed, expert, module),
          DropoutThreshold(masks.rate)};
}

}  // namespace lockstep
