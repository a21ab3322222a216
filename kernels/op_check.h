#pragma once

#include "base/status.h"
#include "kernels/ops.h"

namespace lockstep {

// INTERNAL, naming the op and the rule, if the operands' shapes do not fit one
// another. Every back end calls it before it touches memory.
absl::Status CheckOp(const Op& op);

}  // namespace lockstep
