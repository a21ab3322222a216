// Values for parameters, a piece at a time, so that no rank holds a whole model
// in host memory.
#pragma once

#include <cstdint>
#include <functional>

#include "config/parameter_layout.h"
#include "kernels/device.h"

namespace lockstep {

// Writes those of a parameter's elements, counted along its rows, to `out`.
using ParameterSource = std::function<absl::Status(const Parameter& parameter,
                                                   Range elements, float* out)>;

// The family's usual initialisation. A value depends on the seed and its own
// place alone, so every layout of workers starts from the same model.
ParameterSource RandomParameters(const v1::ModelShape& shape, uint64_t seed);

// Fills `flat`, which holds the layout's elements in `extent`, and waits.
absl::Status UploadParameters(const ParameterSource& source,
                              const ParameterLayout& layout, Range extent,
                              const Tensor& flat, Stream& stream);

}  // namespace lockstep
