// Ops that no layer uses yet, and whose kernels are still to come.
#include <cstdlib>

#include "kernels/reference/reference_ops.h"

namespace lockstep::reference {

void Run(const ApplySinks&) { std::abort(); }
void Run(const SinkGradient&) { std::abort(); }
void Run(const RouteTokens&) { std::abort(); }
void Run(const RouteTokensBackward&) { std::abort(); }
void Run(const SortPicks&) { std::abort(); }
void Run(const CombineExperts&) { std::abort(); }
void Run(const CombineExpertsBackward&) { std::abort(); }
void Run(const TallyRouting&) { std::abort(); }
void Run(const BalanceLoss&) { std::abort(); }
void Run(const GroupedMatMul&) { std::abort(); }
void Run(const GroupedWeightGradient&) { std::abort(); }
void Run(const GroupedAddRows&) { std::abort(); }
void Run(const CopyStack&) { std::abort(); }
void Run(const DequantizeStack&) { std::abort(); }

}  // namespace lockstep::reference
