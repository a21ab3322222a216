#include "kernels/cpu/cpu_ops.h"

namespace lockstep::cpu {

void Run(const LoraProjection&, Context&) {}
void Run(const LoraWeightGradient&, Context&) {}
void Run(const LoraInputGradient&, Context&) {}

}  // namespace lockstep::cpu
