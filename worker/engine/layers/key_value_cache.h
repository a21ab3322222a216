#pragma once

#include "kernels/device.h"
#include "model/description.h"

namespace lockstep {

// The keys and values of the tokens that came before a micro-batch's own.
class KeyValueCache {
 public:
  virtual ~KeyValueCache() = default;

  // Does `op` for tokens that follow the cached ones, and keeps theirs too.
  virtual void Attend(const AttentionLayer& layer, const AttentionForward& op,
                      Stream& stream) = 0;
};

}  // namespace lockstep
