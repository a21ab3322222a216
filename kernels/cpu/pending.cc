// Ops that no layer uses yet, and whose kernels are still to come.
#include <cstdlib>

#include "kernels/cpu/cpu_ops.h"

namespace lockstep::cpu {

void Run(const ApplySinks&, Context&) { std::abort(); }
void Run(const SinkGradient&, Context&) { std::abort(); }
void Run(const RouteTokens&, Context&) { std::abort(); }
void Run(const RouteTokensBackward&, Context&) { std::abort(); }
void Run(const SortPicks&, Context&) { std::abort(); }
void Run(const CombineExperts&, Context&) { std::abort(); }
void Run(const CombineExpertsBackward&, Context&) { std::abort(); }
void Run(const TallyRouting&, Context&) { std::abort(); }
void Run(const BalanceLoss&, Context&) { std::abort(); }
void Run(const GroupedMatMul&, Context&) { std::abort(); }
void Run(const GroupedWeightGradient&, Context&) { std::abort(); }
void Run(const GroupedAddRows&, Context&) { std::abort(); }
void Run(const CopyStack&, Context&) { std::abort(); }
void Run(const DequantizeStack&, Context&) { std::abort(); }

}  // namespace lockstep::cpu
