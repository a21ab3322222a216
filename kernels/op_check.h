#pragma once

#include "base/status.h"
#include "kernels/ops.h"

namespace lockstep {

// INTERNAL, naming the op and the rule, if the operands' shapes do not fit one
// another. Every back end calls it before it touches memory.
absl::Status CheckOp(const Op& op);

// As ops.h spells it.
std::string_view NameOf(const Op& op);

}  // namespace lockstep
