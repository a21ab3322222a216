#pragma once

#include "base/dtype.h"
#include "worker/engine/parameter_source.h"

namespace lockstep {

// The model's own parameters as the job has left them: quantized ones as their
// codes stand for them, with trained slices in place and adapters added in.
// `trained` has the trained parameters, and `start` the frozen ones.
// A matrix with an adapter comes as values that `dtype` holds exactly. They are
// rounded stochastically, since rounding to the nearest would lose every change
// under half a last place. The noise depends on the element alone.
// Ask it for whole rows, within one of transformers' modules and one expert,
// that start a multiple of 64 rows into those.
ParameterSource MergedParameters(ParameterSource start, ParameterSource trained,
                                 DType dtype);

}  // namespace lockstep
