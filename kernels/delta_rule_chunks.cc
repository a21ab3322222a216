#include "kernels/ops/linear_attention.h"

namespace lockstep {

int64_t DeltaRuleShape::ForwardWorkspace() const { return tokens; }
int64_t DeltaRuleShape::BackwardWorkspace() const { return tokens; }

}  // namespace lockstep
