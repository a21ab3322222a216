#include "kernels/cpu/logit_cap.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/logit_cap.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

// It keeps a NaN. Near 0, where the exponential's form would cancel, it is
// Taylor's series, whose next term is below FP32's rounding there.
HWY_INLINE Floats Tanh(Floats x) {
  const Floats square = hn::Mul(x, x);
  Floats series = Splat(-1382.0F / 155925);
  for (const float term : {62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3})
    series = hn::MulAdd(series, square, Splat(term));
  const Floats near = hn::MulAdd(hn::Mul(series, square), x, x);
  const Floats magnitude = hn::Min(hn::Abs(x), Splat(20));
  const Floats decay = Exp2(hn::Mul(magnitude, Splat(-2 * kLog2E)));
  const Floats far =
      hn::Div(hn::Sub(Splat(1), decay), hn::Add(Splat(1), decay));
  return hn::IfThenElse(hn::Gt(hn::Abs(x), Splat(0.375F)),
                        hn::CopySignToAbs(far, x), near);
}

void CapLogits(const Tensor& raw, float cap, const Tensor& capped) {
  const Row in(raw, 0);
  const Row out(capped.As<float>());
  ForEachVector(raw.cols, [&](Lanes at) SIMD_LAMBDA {
    const Floats tanh = Tanh(hn::Mul(in.Load(at), Splat(1 / cap)));
    out.Store(at, hn::Mul(tanh, Splat(cap)));
  });
}

void DifferentiateCap(const Tensor& raw, float cap, const Tensor& d_capped) {
  const Row logits(raw, 0);
  const Row gradient(d_capped.As<float>());
  ForEachVector(raw.cols, [&](Lanes at) SIMD_LAMBDA {
    const Floats tanh = Tanh(hn::Mul(logits.Load(at), Splat(1 / cap)));
    logits.Store(
        at, hn::Mul(gradient.Load(at), hn::NegMulAdd(tanh, tanh, Splat(1))));
  });
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(CapLogits);
HWY_EXPORT(DifferentiateCap);

CappedRow::CappedRow(const Tensor& logits, int64_t token, int64_t cols,
                     float cap, float* scratch)
    : raw_(logits.Rows({token, token + 1}).Cols({0, cols})),
      capped_(logits),
      cap_(cap) {
  if (cap == 0) return;
  capped_ = Tensor::Dense(scratch, DType::kF32, logits.rows, cols);
  capped_.stride = 0;
  HWY_DYNAMIC_DISPATCH(CapLogits)(raw_, cap, capped_);
}

void CappedRow::PassGradientBack() const {
  if (cap_ > 0) HWY_DYNAMIC_DISPATCH(DifferentiateCap)(raw_, cap_, capped_);
}

}  // namespace lockstep::cpu
#endif
