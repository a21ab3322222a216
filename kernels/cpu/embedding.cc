#include "kernels/cpu/cpu_ops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/embedding.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

void LookUp(const EmbeddingForward& op, Range tokens) {
  for (int64_t i = tokens.begin; i < tokens.end; ++i) {
    const Row token(op.token_table, op.tokens.As<int32_t>()[i]);
    const Row position(op.position_table, op.positions.As<int32_t>()[i]);
    const Row out(op.out, i);
    ForEachVector(op.out.cols, [&](Lanes at) SIMD_LAMBDA {
      const Floats value = token.Load(at);
      out.Store(at,
                position.present() ? hn::Add(value, position.Load(at)) : value);
    });
  }
}

void Scatter(const EmbeddingBackward& op, Range cols) {
  for (int64_t i = 0; i < op.d_out.rows; ++i) {
    const int32_t id = op.tokens.As<int32_t>()[i];
    const Row d_token(op.d_token_table, id, cols.begin);
    const Row d_position(op.d_position_table, op.positions.As<int32_t>()[i],
                         cols.begin);
    const Row d_out(op.d_out, i, cols.begin);
    ForEachVector(cols.size(), [&](Lanes at) SIMD_LAMBDA {
      if (id != op.padding_token) d_token.Add(at, d_out.Load(at));
      if (d_position.present()) d_position.Add(at, d_out.Load(at));
    });
  }
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(LookUp);
HWY_EXPORT(Scatter);

void Run(const EmbeddingForward& op, Context& context) {
  context.ForEachRange(op.out.rows, op.out.cols, [&](Range tokens) {
    HWY_DYNAMIC_DISPATCH(LookUp)(op, tokens);
  });
}

void Run(const EmbeddingBackward& op, Context& context) {
  // Split by columns, so that a repeated token's rows are added in order.
  constexpr int64_t kStrip = 128;
  context.ForEachTask(
      CeilDiv(op.d_out.cols, kStrip), [&](int64_t task, ThreadScratch&) {
        HWY_DYNAMIC_DISPATCH(Scatter)(op, Block(op.d_out.cols, kStrip, task));
      });
}

}  // namespace lockstep::cpu
#endif
