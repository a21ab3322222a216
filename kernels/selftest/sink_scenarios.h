// Scenarios for attention sinks.
#pragma once

#include "kernels/selftest/workbench.h"

namespace lockstep {

// Both ways, with sinks from far below the keys' scores to far above.
Scenario Sinks(DType compute, int64_t tokens, int64_t heads, int64_t head_size);

}  // namespace lockstep
