#pragma once

#include "worker/engine/layers/pass.h"

namespace lockstep {

void ForwardEmbeddings(Pass& pass, const Tensor& out);
// It may change `d_out`.
void BackwardEmbeddings(Pass& pass, const Tensor& d_out);

}  // namespace lockstep
