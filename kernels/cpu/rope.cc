#include "kernels/cpu/cpu_ops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/rope.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

void Rotate(const Rope& op, Range rows) {
  const int64_t half = op.table.cols / 2;
  const Floats direction = Splat(op.inverse ? -1 : 1);
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    auto* angles = op.table.As<float>(op.positions.As<int32_t>()[r]);
    const Row cosines(angles);
    const Row sines(angles + half);
    for (int64_t head = 0; head < op.x.cols; head += op.head_size()) {
      const Row low(op.x, r, head);
      const Row high(op.x, r, head + half);
      ForEachVector(half, [&](Lanes at) SIMD_LAMBDA {
        const Floats cos = cosines.Load(at);
        const Floats sin = hn::Mul(sines.Load(at), direction);
        const Floats a = low.Load(at);
        const Floats b = high.Load(at);
        low.Store(at, hn::NegMulAdd(b, sin, hn::Mul(a, cos)));
        high.Store(at, hn::MulAdd(a, sin, hn::Mul(b, cos)));
      });
    }
  }
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(Rotate);

void Run(const Rope& op, Context& context) {
  context.ForEachRange(op.x.rows, op.x.cols, [&](Range rows) {
    HWY_DYNAMIC_DISPATCH(Rotate)(op, rows);
  });
}

}  // namespace lockstep::cpu
#endif
