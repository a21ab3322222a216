#pragma once

#include "kernels/device.h"
#include "model/description.h"

namespace lockstep {

// What the layers keep of the tokens that came before a micro-batch's own.
class KeyValueCache {
 public:
  // As the ops of kernels/ops/linear_attention.h take and update them.
  struct RecurrentState {
    Tensor tail;
    Tensor state;
  };

  virtual ~KeyValueCache() = default;

  // Does `op` for tokens that follow the cached ones, and keeps theirs too.
  virtual void Attend(const AttentionLayer& layer, const AttentionForward& op,
                      Stream& stream) = 0;
  virtual RecurrentState StateOf(const GatedDeltaLayer& layer) = 0;
};

}  // namespace lockstep
