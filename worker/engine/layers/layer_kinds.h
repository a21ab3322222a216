// A shape's choices, as ops name them.
#pragma once

#include "kernels/ops.h"
#include "lockstep/v1/model_shape.pb.h"

namespace lockstep {

inline NormKind NormKindOf(const v1::ModelShape& shape) {
  return shape.norm() == v1::ModelShape::NORM_LAYER ? NormKind::kLayerNorm
                                                    : NormKind::kRmsNorm;
}

inline Activation ActivationOf(const v1::ModelShape& shape) {
  if (shape.activation() == v1::ModelShape::ACTIVATION_SWIGLU)
    return Activation::kSwiGlu;
  if (shape.activation() == v1::ModelShape::ACTIVATION_GEGLU)
    return Activation::kGeGlu;
  return shape.activation() == v1::ModelShape::ACTIVATION_GELU_ERF
             ? Activation::kGeluErf
             : Activation::kGeluTanh;
}

}  // namespace lockstep
