#include <cstdlib>

#include "kernels/cpu/cpu_ops.h"

namespace lockstep::cpu {

// Not written yet.
void Run(const ConvolutionForward&, Context&) { std::abort(); }
void Run(const ConvolutionBackward&, Context&) { std::abort(); }
void Run(const DeltaGatesForward&, Context&) { std::abort(); }
void Run(const DeltaGatesBackward&, Context&) { std::abort(); }
void Run(const DeltaRuleForward&, Context&) { std::abort(); }
void Run(const DeltaRuleBackward&, Context&) { std::abort(); }
void Run(const GateForward&, Context&) { std::abort(); }
void Run(const GateBackward&, Context&) { std::abort(); }

}  // namespace lockstep::cpu
