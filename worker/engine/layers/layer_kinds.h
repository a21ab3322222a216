// A layer's settings, as ops name them.
#pragma once

#include "kernels/ops.h"
#include "model/layer_spec.h"

namespace lockstep {

inline NormKind NormKindOf(const NormSpec& spec) {
  return spec.is_layer_norm ? NormKind::kLayerNorm : NormKind::kRmsNorm;
}

inline Activation ActivationOf(const MlpSpec& spec) {
  switch (spec.activation) {
    case MlpSpec::Function::kGeluTanh:
      return Activation::kGeluTanh;
    case MlpSpec::Function::kGeluErf:
      return Activation::kGeluErf;
    case MlpSpec::Function::kGeGlu:
      return Activation::kGeGlu;
    case MlpSpec::Function::kClampedSwiGlu:
      return Activation::kClampedSwiGlu;
    case MlpSpec::Function::kSwiGlu:
      break;
  }
  return Activation::kSwiGlu;
}

}  // namespace lockstep
