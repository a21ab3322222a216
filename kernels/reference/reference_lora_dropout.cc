#include "kernels/reference/reference_ops.h"

namespace lockstep::reference {

void Run(const LoraProjection&) {}
void Run(const LoraWeightGradient&) {}
void Run(const LoraInputGradient&) {}

}  // namespace lockstep::reference
