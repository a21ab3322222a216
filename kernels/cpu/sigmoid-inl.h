// A file of ops includes this once for each of Highway's targets.
#if defined(LOCKSTEP_KERNELS_CPU_SIGMOID_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_KERNELS_CPU_SIGMOID_INL_H
#undef LOCKSTEP_KERNELS_CPU_SIGMOID_INL_H
#else
#define LOCKSTEP_KERNELS_CPU_SIGMOID_INL_H
#endif

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

// It may drop a NaN, which x itself must then carry into the result.
HWY_INLINE Floats Sigmoid(Floats x) {
  const Floats exponent = hn::Min(hn::Mul(x, Splat(-kLog2E)), Splat(126));
  return hn::Div(Splat(1), hn::Add(Splat(1), Exp2(exponent)));
}

struct ValueAndSlope {
  Floats value;
  Floats slope;
};

HWY_INLINE ValueAndSlope Silu(Floats x) {
  const Floats sigmoid = Sigmoid(x);
  return {hn::Mul(x, sigmoid),
          hn::MulAdd(x, hn::NegMulAdd(sigmoid, sigmoid, sigmoid), sigmoid)};
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
