#pragma once

#include "worker/engine/layers/pass.h"

namespace lockstep {

void ForwardEmbeddings(Pass& pass, const Tensor& out);
void BackwardEmbeddings(Pass& pass, const Tensor& d_out);

}  // namespace lockstep
