#include "kernels/cpu/cpu_ops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/activation.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/sigmoid-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

namespace {

// Each activation is x · gate(x), for a gate that rises from 0 to 1.
struct Gate {
  Floats value;
  Floats slope;
};

// The standard normal's distribution function and density. The former is
// Abramowitz and Stegun's formula 26.2.17, good to 7.5e-8.
HWY_INLINE Gate NormalGate(Floats x) {
  const Floats density = hn::Mul(
      Splat(0.39894228F), Exp2(hn::Mul(hn::Mul(x, x), Splat(-kLog2E / 2))));
  const Floats t =
      hn::Div(Splat(1), hn::MulAdd(hn::Abs(x), Splat(0.2316419F), Splat(1)));
  Floats series = Splat(1.330274429F);
  for (const float term :
       {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F}) {
    series = hn::MulAdd(series, t, Splat(term));
  }
  const Floats tail = hn::Mul(density, hn::Mul(series, t));
  return {hn::IfThenElse(hn::Lt(x, Splat(0)), tail, hn::Sub(Splat(1), tail)),
          density};
}

HWY_INLINE Gate GateOf(Activation kind, Floats x) {
  if (kind == Activation::kGeluErf) return NormalGate(x);
  Floats inner = x;
  Floats inner_slope = Splat(1);
  if (HasTanhGelu(kind)) {
    // (1 + tanh u) / 2 is sigmoid(2u), for u = sqrt(2/π) · (x + 0.044715 x³).
    constexpr float kLinear = 1.5957691216F;
    constexpr float kCubic = kLinear * 0.044715F;
    const Floats square = hn::Mul(x, x);
    inner = hn::Mul(x, hn::MulAdd(square, Splat(kCubic), Splat(kLinear)));
    inner_slope = hn::MulAdd(square, Splat(3 * kCubic), Splat(kLinear));
  }
  if (kind == Activation::kClampedSwiGlu) {
    inner_slope = Splat(kSwiGluAlpha);
    inner = hn::Mul(x, inner_slope);
  }
  const Floats sigmoid = Sigmoid(inner);
  return {sigmoid,
          hn::Mul(hn::NegMulAdd(sigmoid, sigmoid, sigmoid), inner_slope)};
}

// These two keep a NaN, which Min and Max may drop.
HWY_INLINE Floats ClampedGate(Activation kind, Floats x) {
  if (kind != Activation::kClampedSwiGlu) return x;
  const Floats limit = Splat(kSwiGluLimit);
  return hn::IfThenElse(hn::Gt(x, limit), limit, x);
}

HWY_INLINE Floats UpFactor(Activation kind, Floats up) {
  if (kind != Activation::kClampedSwiGlu) return up;
  return hn::Add(hn::CopySign(ClampedGate(kind, hn::Abs(up)), up), Splat(1));
}

HWY_INLINE Floats ZeroPastLimit(Activation kind, Floats x, Floats gradient) {
  if (kind != Activation::kClampedSwiGlu) return gradient;
  return hn::IfThenZeroElse(hn::Gt(x, Splat(kSwiGluLimit)), gradient);
}

// Calls `function` with both as constants.
template <typename Function>
HWY_INLINE void WithConstants(Activation kind, DType dtype,
                              const Function& function) {
  WithConstant(dtype, [&](auto type) SIMD_LAMBDA {
    if (kind == Activation::kSwiGlu) return function(Activation::kSwiGlu, type);
    if (kind == Activation::kGeGlu) return function(Activation::kGeGlu, type);
    if (kind == Activation::kClampedSwiGlu)
      return function(Activation::kClampedSwiGlu, type);
    if (kind == Activation::kGeluErf)
      return function(Activation::kGeluErf, type);
    function(Activation::kGeluTanh, type);
  });
}

}  // namespace

void Activate(const ActivationForward& op, Range rows) {
  WithConstants(
      op.kind, op.in.dtype, [&](Activation kind, DType dtype) SIMD_LAMBDA {
        for (int64_t r = rows.begin; r < rows.end; ++r) {
          const Row in = Row(op.in, r).Of(dtype);
          const Row up = Row(op.in, r, op.in.cols - op.out.cols).Of(dtype);
          const Row out = Row(op.out, r).Of(dtype);
          ForEachVector(op.out.cols, [&](Lanes at) SIMD_LAMBDA {
            const Floats x = ClampedGate(kind, in.Load(at));
            const Floats y = hn::Mul(x, GateOf(kind, x).value);
            out.Store(at, IsGated(kind)
                              ? hn::Mul(y, UpFactor(kind, up.Load(at)))
                              : y);
          });
        }
      });
}

void Differentiate(const ActivationBackward& op, Range rows) {
  const int64_t up_col = op.in.cols - op.d_out.cols;
  WithConstants(
      op.kind, op.in.dtype, [&](Activation kind, DType dtype) SIMD_LAMBDA {
        for (int64_t r = rows.begin; r < rows.end; ++r) {
          const Row in = Row(op.in, r).Of(dtype);
          const Row up = Row(op.in, r, up_col).Of(dtype);
          const Row d_out = Row(op.d_out, r).Of(dtype);
          const Row d_in = Row(op.d_in, r).Of(dtype);
          const Row d_up = Row(op.d_in, r, up_col).Of(dtype);
          const Row out = Row(op.out, r).Of(dtype);
          ForEachVector(op.d_out.cols, [&](Lanes at) SIMD_LAMBDA {
            const Floats raw_x = in.Load(at);
            const Floats x = ClampedGate(kind, raw_x);
            const Floats d = d_out.Load(at);
            const Gate gate = GateOf(kind, x);
            Floats y = hn::Mul(x, gate.value);
            Floats d_x = hn::Mul(d, hn::MulAdd(x, gate.slope, gate.value));
            if (IsGated(kind)) {
              const Floats raw_up = up.Load(at);
              const Floats factor = UpFactor(kind, raw_up);
              d_up.Store(at,
                         ZeroPastLimit(kind, hn::Abs(raw_up), hn::Mul(d, y)));
              d_x = ZeroPastLimit(kind, raw_x, hn::Mul(d_x, factor));
              y = hn::Mul(y, factor);
            }
            d_in.Store(at, d_x);
            if (out.present()) out.Store(at, y);
          });
        }
      });
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(Activate);
HWY_EXPORT(Differentiate);

void RunOnThisThread(const ActivationForward& op) {
  HWY_DYNAMIC_DISPATCH(Activate)(op, {0, op.in.rows});
}

void RunOnThisThread(const ActivationBackward& op) {
  HWY_DYNAMIC_DISPATCH(Differentiate)(op, {0, op.in.rows});
}

void Run(const ActivationForward& op, Context& context) {
  context.ForEachRange(op.in.rows, op.in.cols, [&](Range rows) {
    HWY_DYNAMIC_DISPATCH(Activate)(op, rows);
  });
}

void Run(const ActivationBackward& op, Context& context) {
  context.ForEachRange(op.in.rows, op.in.cols, [&](Range rows) {
    HWY_DYNAMIC_DISPATCH(Differentiate)(op, rows);
  });
}

}  // namespace lockstep::cpu
#endif
